"""Calls single ops on tensors, and prints the shader of one of them.

python examples/ops.py
"""

import numpy as np

import texelrt
from texelrt import functional as F

picture = texelrt.Tensor(np.arange(4 * 8 * 8.0).reshape(1, 4, 8, 8))
blur = texelrt.Tensor(np.full((4, 1, 3, 3), 1 / 9))

blurred = F.conv(picture, blur, group=4)  # depthwise
with texelrt.flags.override(print_shader="pool_max"):
    pooled = F.max_pool(blurred + 1, kernel_shape=[2, 2], strides=[2, 2])
row = F.scatter_nd(pooled[0, 0, 0], [[0]], [-1])

print(pooled)
print(row.numpy().round())
