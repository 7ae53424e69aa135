"""Seeded random calls of texelrt.numpy, eager and under jit, against NumPy in float64."""

import zlib

import numpy as np
import pytest
import torch
from support.gpu_tools import assert_close, floats

import texelrt
import texelrt.numpy as xp
from texelrt import InputError, Tensor
from texelrt import functional as F

BACKENDS = ("vulkan", "webgpu", "gl")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
NUMBERS, ANY = ("float32",) * 4 + INTEGERS, ("float32",) * 4 + ("bool", "float16", *INTEGERS)


class Draw:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self, least=0, smallest=1):
        return tuple(self.rng.integers(smallest, 6, self.rng.integers(least, 4)).tolist())

    def array(self, dtypes=ANY, shape=None, least=0):
        dtype, shape = np.dtype(self.pick(dtypes)), self.shape(least) if shape is None else shape
        if dtype.kind == "f":  # in quarters, so that ties and whole quotients occur
            return np.asarray(self.rng.integers(-20, 21, shape) / 4, dtype)
        return np.asarray(
            self.rng.integers(
                -9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 10, shape
            ),
            dtype,
        )

    def pair(self, dtypes):
        shape = self.shape(smallest=self.pick([0, 1, 1, 1, 1]))
        other = [self.pick([size, size, 1]) for size in shape[self.pick([0, 0, 1]) :]]
        return self.array(dtypes, shape), self.array(dtypes, other)

    def axis(self, x):
        return int(self.rng.integers(-x.ndim, x.ndim))

    def axes(self, x):
        chosen = tuple(at for at in range(x.ndim) if self.pick([True, False]))
        return self.pick([None, chosen, self.axis(x)])

    def index(self, x):
        """A key, in which `Ellipsis` and None fall anywhere."""
        parts, axis, masked = [], 0, False
        while axis < x.ndim and self.pick([True] * 6 + [False]):
            size = x.shape[axis]
            bounds = [self.pick([None, *range(-size - 1, size + 2)]) for _ in range(2)]
            kinds = [
                int(self.rng.integers(-size, size)),
                slice(*bounds, self.pick([None, 1, 2, -1, -2])),
                self.rng.integers(-size, size, (1,) if masked else self.pick([(1,), (2, 1)])),
                None,
            ]
            if not masked:
                kinds.append(self.array(["bool"], x.shape[axis : axis + self.pick([1, 2])]))
            parts.append(self.pick(kinds))
            is_mask = getattr(parts[-1], "dtype", None) == np.bool_
            masked, axis = (
                masked or is_mask,
                axis + (parts[-1].ndim if is_mask else parts[-1] is not None),
            )
        if axis == x.ndim:
            parts.insert(self.rng.integers(len(parts) + 1), ...)
        return tuple(parts)


def along(name, dtypes=ANY, **options):
    def case(draw):
        x = draw.array(dtypes, least=1)
        return name, [x], {"axis": draw.axis(x), **options}

    return case


def over(name, dtypes, **options):
    def case(draw):
        x = draw.array(dtypes, least=1)
        return name, [x], {"axis": draw.axes(x), "keepdims": draw.pick([True, False]), **options}

    return case


def of(name, make, least=1, dtypes=ANY):
    """`make` gives the arguments, from a first array."""
    return lambda draw: (name, make(draw, draw.array(dtypes, least=least)), {})


def unary(names, dtypes):
    return {n: lambda draw, n=n: (n, [draw.array(dtypes)], {}) for n in names.split()}


def binary(names, dtypes):
    return {n: lambda draw, n=n: (n, draw.pair(dtypes), {}) for n in names.split()}


def _places(draw, x, shape):
    return draw.rng.integers(-x.shape[-1], x.shape[-1], shape)


CASES = {
    **unary(
        "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10", ["float32"]
    ),
    **unary("sin sinh tan tanh sqrt reciprocal signbit", ["float32"]),
    **unary("abs ceil floor round trunc sign square negative isfinite isinf isnan", NUMBERS),
    **unary("bitwise_invert", ("bool", *INTEGERS)),
    **unary("logical_not zeros_like ravel flip unique_counts", ANY),
    **binary("add multiply maximum minimum logical_and logical_xor", ANY),
    **binary("equal not_equal less less_equal greater greater_equal", ANY),
    **binary("subtract divide floor_divide remainder", NUMBERS),
    **binary("atan2 copysign hypot logaddexp isclose", ["float32"]),
    **binary("bitwise_and bitwise_or bitwise_xor", ("bool", *INTEGERS)),
    **binary("bitwise_left_shift bitwise_right_shift pow", ("uint8", "uint32")),
    **{n: over(n, ANY) for n in ("sum", "max", "min", "all", "any", "count_nonzero", "mean")},
    "prod": over("prod", INTEGERS),
    "var": over("var", NUMBERS, correction=1),
    "std": over("std", NUMBERS),
    **{n: along(n) for n in ("argmax", "argmin", "sort", "diff", "unstack")},
    "argsort": along("argsort", stable=True),
    "cumulative_sum": along("cumulative_sum", include_initial=True),
    "cumulative_prod": along("cumulative_prod", INTEGERS),
    "where": lambda draw: ("where", [draw.array(["bool"], (1,)), *draw.pair(ANY)], {}),
    "clip": of("clip", lambda d, x: [x, d.pick([None, 1]), 4], dtypes=NUMBERS),
    "concat": of("concat", lambda d, x: [[x, d.array(ANY, x.shape)], d.axis(x)]),
    "stack": of("stack", lambda d, x: [[x, x, d.array(ANY, x.shape)], d.axis(x)]),
    "split": of("split", lambda d, x: [x, [1, 3], d.axis(x)]),
    "roll": of("roll", lambda d, x: [x, d.pick([-7, 0, 2]), d.pick([None, d.axis(x)])]),
    "tile": of("tile", lambda d, x: [x, d.shape(1)]),
    "repeat": of("repeat", lambda d, x: [x, d.pick([2, list(range(x.shape[-1]))]), -1]),
    "pad": of("pad", lambda d, x: [x, d.pick([1, (0, 2)]), d.pick(["constant", "edge", "wrap"])]),
    "moveaxis": of("moveaxis", lambda d, x: [x, d.axis(x), d.axis(x)]),
    "expand_dims": of("expand_dims", lambda d, x: [x, d.pick([-1, (0, 2)])]),
    "broadcast_to": of("broadcast_to", lambda d, x: [x, (2, *x.shape)]),
    "tril": of("tril", lambda d, x: [x, d.pick([-1, 0, 2])], least=2),
    "nonzero": of("nonzero", lambda d, x: [x]),
    "take": of("take", lambda d, x: [x, _places(d, x, d.shape()), -1]),
    "along": of("take_along_axis", lambda d, x: [x, _places(d, x, (1,) * (x.ndim - 1) + (3,)), -1]),
    "matmul": of("matmul", lambda d, x: [x, d.array(ANY, (x.shape[-1], 3))]),
    "tensordot": of("tensordot", lambda d, x: [x, d.array(NUMBERS, x.shape[-2:] + (2,))], least=2),
    "vecdot": of("vecdot", lambda d, x: [x, d.array(NUMBERS, x.shape[-1:])], dtypes=NUMBERS),
    "isin": of("isin", lambda d, x: [x, d.array(NUMBERS)], dtypes=NUMBERS),
    "meshgrid": lambda d: ("meshgrid", [d.array(["int32"], (n,)) for n in (2, 3, 4)], {}),
    "arange": lambda d: ("arange", [d.pick([0, 7]), d.pick([-3, 9]), d.pick([-2, 1, 0.5])], {}),
    "eye": lambda d: ("eye", [d.pick([1, 3]), 4, d.pick([-1, 0, 2])], {}),
    "searchsorted": lambda d: (
        "searchsorted",
        [np.sort(d.array(NUMBERS, (d.pick([1, 4, 7]),))), d.array(NUMBERS)],
        {"side": d.pick(["left", "right"])},
    ),
    **{f"index{n}": of("index", lambda d, x: [x, d.index(x)], least=2) for n in range(15)},
}


def mapped(function, value):
    if isinstance(value, list | tuple):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, np.ndarray) else value


def leaves(value):
    return (
        [x for item in value for x in leaves(item)] if isinstance(value, list | tuple) else [value]
    )


def compare(case, backend, seed):
    draw = Draw(zlib.crc32(case.encode()), seed)
    name, arguments, options = CASES[case](draw)

    def call(module, *arguments):
        if name == "index":
            return arguments[0][arguments[1]]
        return getattr(module, name)(*arguments, **options)

    with np.errstate(all="ignore"):
        wide = mapped(lambda x: x.astype(np.float64) if x.dtype.kind == "f" else x, arguments)
        want, typed = leaves(call(np, *wide)), leaves(call(np, *arguments))
    with F.using(backend, strict=True):
        function = draw.pick([call, texelrt.jit(call)])
        got = leaves(function(xp, *mapped(Tensor, arguments)))
    given = {x.dtype.name for x in leaves(arguments) if isinstance(x, np.ndarray)}
    for tensor, value, numpys in zip(got, want, typed, strict=True):
        dtype = np.asarray(numpys).dtype
        # Where NumPy has float64, or a narrow float for narrow integers.
        if dtype.kind == "f" and name not in ("index", "take", "take_along_axis"):
            dtype = np.dtype(
                "float16" if "float16" in given and given <= {"float16", "bool"} else "float32"
            )
        tolerance = 2e-3 if dtype == np.float16 else 1e-4
        assert_close(tensor.numpy(), np.asarray(value).astype(dtype), tolerance)


@pytest.mark.filterwarnings("ignore:Degrees of freedom")
@pytest.mark.parametrize("case", CASES)
def test_a_random_call_matches_numpy(case):
    """The cases take turns on the back ends."""
    compare(case, BACKENDS[list(CASES).index(case) % 3], 0)


@pytest.mark.models
@pytest.mark.filterwarnings("ignore:Degrees of freedom")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_more_random_calls_match_numpy(case, backend):
    for seed in range(3):
        compare(case, backend, 1 + seed * 3 + BACKENDS.index(backend))


@pytest.fixture
def vulkan():
    with F.using("vulkan", strict=True):
        yield


def test_a_high_rank_plans_quickly(vulkan):
    """A proof about a product of 24 sizes once had 2**24 terms."""
    x = xp.reshape(np.arange(24).reshape(2, 3, 4), [1] * 11 + [6] + [1] * 11 + [4])
    assert x.numpy().ravel().tolist() == list(range(24))


def test_empty_corners(vulkan):
    device = xp.ones(3).device
    assert xp.asarray(np.zeros(0, np.int32), device=device).shape == (0,)
    assert xp.ones((2, 5))[np.zeros(0, bool)].shape == (0, 5)
    assert not xp.eye(2, 3, k=2**70).any()


def test_methods_chain(vulkan):
    def chain(xp, x):
        y = xp.where(x > 0, x / 3, -1.0).reshape(-1, 5).T.astype("float16").sum(axis=0)
        return y, x.transpose(1, 0).flatten()[::3].cumsum().round(1), np.mean(x, axis=1)

    for got, want in zip(chain(xp, Tensor(floats(4, 10))), chain(np, floats(4, 10)), strict=True):
        assert_close(got.numpy(), want, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    "left, right, dtype",
    [
        ("uint8", 0.5, "float32"),
        ("uint8", 3, "uint8"),
        ("bool", 3, "int64"),
        ("float16", 0.5, "float16"),
        ("float16", np.float64(0.5), "float16"),
        ("int64", np.float16(1), "float32"),
        ("uint8", np.int8(1), "int16"),
        ("int32", [1, 2], "int32"),
        ("bfloat16", np.float16(1), "float32"),
    ],
)
def test_promotion(left, right, dtype):
    assert xp.result_type(left, right) == dtype == (Tensor([1, 0], left) * right).dtype


@pytest.mark.parametrize("name", ["atan2", "hypot", "copysign", "logaddexp", "nextafter"])
def test_zeros_infinities_and_nan(vulkan, name):
    x = np.float32([0.0, -0.0, 1, -3e30, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x[:, None], x)
    got = texelrt.jit(getattr(xp, name))(x[:, None], x).numpy()
    assert_close(got, want, rtol=0 if name == "nextafter" else 1e-5, atol=0)


def test_answers_that_callers_round_are_exact(vulkan):
    assert xp.log2([8, 2**29, 0.125]).tolist() == [3, 29, -3]
    assert xp.log10([1000, 1e7]).tolist() == [3, 7]
    assert (Tensor([1.0]) // 0.1).tolist() == [9]
    assert (Tensor([5, 255], "uint8") < 300).tolist() == [True, True]


def test_dlpack_goes_both_ways(vulkan):
    x = floats(3, 50)
    y = xp.from_dlpack(torch.from_numpy(x).T) * 2
    assert y.device.backend == "vulkan" and y.__array_namespace__() is xp
    for other in (np.from_dlpack(y, device="cpu"), torch.from_dlpack(y).numpy()):
        assert_close(other, x.T * 2)
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(y, copy=False)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda x: x[2], "out of range"),
        (lambda x: x[[0, 5]], "out of range"),
        (lambda x: x[Tensor([0, 5])].numpy(), "out of range"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[[True, False, True]], "does not suit"),
        (lambda x: x[0.5], "an index is an integer"),
        (lambda x: x.sum(axis=2), "axis cannot be 2"),
        (lambda x: x.reshape(4), "cannot reshape"),
        (lambda x: x[:0].max(), "empty"),
        (lambda x: x.astype("soup"), "not a type"),
        (lambda x: x.astype("uint8") + 300, "out of bounds for uint8"),
        (lambda x: x.astype("uint64") + x.astype("int8"), "holds both"),
        (lambda x: x & x, "take integers"),
    ],
)
def test_a_wrong_call_names_the_cause(vulkan, call, cause):
    with pytest.raises(InputError, match=cause):
        call(Tensor(floats(2, 3)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_diagonals_and_stacks(backend):
    def compute(x, module):
        return (
            x.diagonal(),
            x.diagonal(2, 2, 1),
            x.diagonal(-1, 1, 2),
            x.trace(1, 0, 2),
            module.diagonal(x, 9),
            module.hstack([x, x]),
            module.hstack([x[0, 0], x[0, 0, 0]]),
            module.vstack([x[0], x[1, 0]]),
        )

    with texelrt.jit(lambda x: compute(x, xp), backend=backend, strict=True) as fast:
        for x in (floats(3, 4, 5), floats(4, 6, 2)):
            for got, want in zip(fast.numpy(x), compute(x, np), strict=True):
                assert_close(got, want)
