import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import check_op, floats, model_of, open_session


@pytest.mark.parametrize(("shape", "axes"), [((128, 72), (1, 0)), ((6, 3, 20), (2, 1, 0))])
def test_a_transpose_in_patches(shape, axes):
    x = floats(*shape)
    check_op({}, "Transpose", x, perm=axes, want=[x.transpose(axes)])


def test_an_output_of_halves_is_stored_as_halves(config):
    x = floats(5, 16).astype(np.float16)
    x[0, :3] = np.inf, -np.inf, 65504
    model = model_of([helper.make_node("Neg", ["x"], ["y"])], {"x": x})
    with open_session(model, precision="f16", **config) as session:
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x, strict=True)
        if config == {"backend": "vulkan"}:
            assert session.profile({"x": x}).kernels[0].bytes == 2 * x.nbytes
