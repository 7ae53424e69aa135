"""Classifies a picture with any ImageNet model in ONNX, and prints the five likeliest classes.

The picture's bytes go up once, and five numbers with their classes come down. All else stays on
the device.

pip install . pillow
python examples/top_five.py resnet50.onnx cat.jpg
"""

import sys

import numpy as np
from PIL import Image, ImageOps

import texelrt
from texelrt import functional as F

MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# As PyTorch and Pillow resize.
BICUBIC = {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}


@texelrt.jit
def prepare(picture):
    """From bytes of [height, width, 3]. One trace serves pictures of any size."""
    values = (picture / 255 - MEAN) / DEVIATION
    return F.resize(values.transpose(2, 0, 1)[None], sizes=[1, 3, 224, 224], **BICUBIC)


@texelrt.jit
def top_five(logits):
    return F.top_k(F.softmax(logits[0]), [5])


def classify(session, picture):
    feeds = {session.get_inputs()[0].name: prepare(picture)}
    logits, *_ = session.run(None, feeds, on_device=True)
    return top_five.numpy(logits)


def main(model, path):
    picture = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
    with texelrt.InferenceSession(model) as session:
        for chance, label in zip(*classify(session, picture), strict=True):
            print(f"{chance:6.1%}  class {label}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
