import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.gpu_tools import model_of, open_session

SMALL = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]


def converted(options, x, dtypes, op="Cast", **attributes):
    nodes = [
        helper.make_node(
            op, "x", [name], to=helper.np_dtype_to_tensor_dtype(np.dtype(name)), **attributes
        )
        for name in dtypes
    ]
    with open_session(model_of(nodes, {"x": x}, dtypes, opset=28), **options) as session:
        return session.run(None, {"x": x})


def assert_same(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64), str(got.dtype))


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def test_every_code_of_the_small_floats(language):
    for name in [*SMALL, "float8_e8m0fnu"]:
        x = np.arange(2 ** ml_dtypes.finfo(name).bits, dtype=np.uint8).view(name)
        assert_same(*converted(language, x, ["float32"]), x.astype(np.float32))


def test_rounding_to_narrow_floats(language):
    # Every tie of every format, and its neighbours.
    ties = np.arange(0x3300_0000, 0x4800_0000, 2**12, dtype=np.uint32)
    sizes = np.append(np.concatenate([ties - 1, ties, ties + 1]).view(np.float32), [0, np.inf])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    for got in converted(language, x, ["float16", "bfloat16", *SMALL], saturate=0):
        assert_same(got, x.astype(got.dtype))
    for got in converted(language, x, SMALL[:2]):
        assert_same(got, numpy_helper.saturate_cast(x, got.dtype))


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_rounding_to_powers_of_two(mode):
    x = np.float32([0, 1e-40, 7e-39, 1e-38, 2.0**-126, 1, 1.25, 1.5, 3.9, 3e38, np.nan])
    (got,) = converted({}, x, ["float8_e8m0fnu"], round_mode=mode)
    assert_same(got, numpy_helper.to_float8e8m0(x, True, mode))


def test_floats_to_integers(language):
    x = np.float32([-1.9, 2.9, 300, 3e9, -5e9, 1e30, -np.inf, np.nan])
    small, narrow, unsigned, wide, truth = converted(
        language, x, ["uint8", "int32", "uint32", "int64", "bool"]
    )
    assert small[:3].tolist() == [255, 2, 44]
    assert narrow.tolist() == [-1, 2, 300, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), 0]
    assert unsigned[:4].tolist() == [2**32 - 1, 2, 300, 3 * 10**9]
    assert wide.tolist() == [-1, 2, 300, 3 * 10**9, -5 * 10**9, 2**63 - 1, -(2**63), 0]
    assert truth.all()


def test_wide_integers(language):
    x = np.array([0, -1, 200, 2**32, -(2**40) - 2**20, 2**63 - 1, -(2**63)])
    for got in converted(language, x, ["int8", "uint16", "uint64", "float32", "float16", "bool"]):
        assert_same(got, x.astype(got.dtype))


def test_the_bits_of_every_half(language):
    codes = np.arange(2**16, dtype=np.uint16)
    halves = codes.view(np.float16)
    assert_same(*converted(language, codes, ["float16"], "BitCast"), halves)
    numbers = ~np.isnan(halves)
    assert_same(*converted(language, halves[numbers], ["uint16"], "BitCast"), codes[numbers])
