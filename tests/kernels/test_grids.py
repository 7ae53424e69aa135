import pytest

from texelrt.backends.gl.engine import edges_for
from texelrt.flags import resolve
from texelrt.kernels.grids import choose_rows, grid, kept_axes

AUTO = {"auto_squarify_narrow_texture": True}

# The shape, the longest edge, whether it is packed, flags, and the rows and columns in values.
TABLE = [
    ([], 4096, False, {}, [1, 1]),
    ([4], 4096, False, {}, [1, 4]),
    ([5, 2], 4096, False, {}, [5, 2]),
    ([5, 1], 4096, False, {}, [5, 1]),
    ([1, 5], 4096, False, {}, [1, 5]),
    ([2, 3, 4], 4096, False, {}, [6, 4]),
    ([3, 256, 256], 4096, False, {}, [768, 256]),
    ([2, 1, 4], 4096, False, {}, [2, 4]),
    ([1, 8, 2], 4096, False, {}, [8, 2]),
    ([2, 2, 256, 256], 4096, False, {}, [1024, 256]),
    ([1, 8, 1, 3], 4096, False, {}, [8, 3]),
    ([1, 3, 1, 8], 4096, False, {}, [3, 8]),
    ([2, 4098], 4096, True, {}, [2, 4098]),
    ([1, 1, 1], 4096, True, {}, [2, 2]),
    ([1, 12], 5, True, {}, [6, 4]),
    ([1, 16], 4096, True, {"max_size_for_narrow_texture": 5}, [6, 6]),
    ([1, 16], 6, True, AUTO, [6, 6]),
    ([], 4096, True, {}, [1, 1]),
    ([5], 4096, True, {}, [2, 6]),
    ([2, 3, 5], 4096, True, {}, [8, 6]),
    ([1, 224, 224, 3], 4096, True, {}, [224, 896]),
    ([5000], 4096, False, {}, [71, 71]),
    ([100, 50, 3], 4096, False, {}, [100, 150]),
    ([2, 3, 4, 5, 6], 4096, False, {}, [27, 27]),
    ([1, 2048], 4096, False, AUTO, [1, 2048]),
    ([1, 3000], 4096, False, AUTO, [55, 55]),
    ([3, 3, 816, 1], 4096, True, {}, [7344, 2]),
    ([3, 3, 816, 1], 4096, True, AUTO, [122, 122]),
    ([3, 3, 816, 1], 2048, True, {}, [122, 122]),
    ([1, 3000], 4096, False, {**AUTO, "max_size_for_narrow_texture": 3000}, [1, 3000]),
]


@pytest.mark.parametrize(("shape", "longest", "packed", "flags", "values"), TABLE)
def test_texture_shape(shape, longest, packed, flags, values):
    edges = edges_for(resolve(max_texture_size=longest, **flags), device_limit=16384)
    shape = [shape[axis] for axis in kept_axes(shape, packed)]
    texels = [-(-edge // 2) if packed else edge for edge in values]
    assert list(grid(shape, packed, choose_rows(shape, packed, edges))) == texels


def test_no_flag_passes_the_limit_of_the_device():
    assert edges_for(resolve(max_texture_size=8192), device_limit=2048).longest == 2048
