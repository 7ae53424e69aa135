"""`texelrt.State`, against NumPy's arrays."""

import copy

import numpy as np
import pytest
from support.gpu_tools import assert_close, floats

import texelrt
import texelrt.numpy as xp

IN_PLACE = ["vulkan", "webgpu"]
BACKENDS = [*IN_PLACE, "gl"]


def jit(function, backend, **options):
    return texelrt.jit(function, backend=backend, strict=backend != "host", **options)


def append(cache, row, at):
    cache[at : at + 1] = row
    return cache[: at + 1].sum(axis=0)


@pytest.mark.parametrize("backend", [*BACKENDS, "host"])
def test_rows_are_appended_with_one_plan(backend):
    cache, rows, fast = texelrt.State((40, 8), "float32"), floats(40, 8), jit(append, backend)
    sums = [fast(cache, rows[at : at + 1], at) for at in range(40)]
    assert_close(np.stack([x.numpy() for x in sums]), rows.cumsum(axis=0))
    assert_close(cache.numpy(), rows)
    assert fast.stats.plans_built <= 3
    for at in (40, 41, -41):
        with pytest.raises(texelrt.InputError, match="out of range"):
            fast(cache, rows[:1], at)
    assert_close(cache.numpy(), rows)


@pytest.mark.parametrize("backend", IN_PLACE)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_kernel_that_computes_a_row_stores_it(backend, dtype):
    cache, weight, xs = texelrt.State((2, 4096, 32), dtype), floats(48, 64), floats(12, 1, 48)

    def step(x, at):
        cache[:, at] = (x @ weight).reshape(2, 32)

    fast = jit(step, backend)
    for at in range(2):
        fast(xs[at], at)
    before = fast.stats
    for at in range(2, 12):
        fast(xs[at], at)
    after = fast.stats
    assert (after.dispatches, after.submits - before.submits) == (1, 10)
    assert (after.recordings, after.plans_built) == (before.recordings, before.plans_built)
    assert after.bytes_moved - before.bytes_moved < 10 * 512
    want = np.zeros(cache.shape, dtype)
    want[:, :12] = (xs[:, 0] @ weight).reshape(12, 2, 32).swapaxes(0, 1)
    assert_close(cache.numpy(), want, rtol=1e-3)


def swap(a, b, x):
    first, old = a[0], a[...]
    a[0] = b[1] + x
    b[1] = first * 2
    a[1:] = a[:-1]
    a[2, 1:3] += 1
    b *= 0.5
    return first + 1, old - a[...], b[1] @ a[...].T


def blocks(a, b, x):
    a[..., -3:-1] = x[:2]
    b[1:3] = a[:2] @ floats(6, 6)
    b[0, 0] = x.max()
    a[2:2] = 7
    return (a.sum(axis=1),)


def scattered(a, b, x):
    a[0] = x
    b[::2, ::-3] = x[:2]
    a[np.array([3, 1])] = b[:2]
    b[b[...] > 0.5] = 0
    return (a[...] + b[...],)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [swap, blocks, scattered])
def test_reads_and_writes_keep_their_order(backend, function):
    class Copying(np.ndarray):
        def __getitem__(self, index):
            return np.array(np.asarray(self)[index])

        def __setitem__(self, index, value):
            np.asarray(self)[index] = value

    arrays = [floats(4, 6, seed=seed).view(Copying) for seed in range(2)]
    states, fast = [texelrt.State((4, 6)) for _ in arrays], jit(function, backend)
    with texelrt.functional.using(backend):
        for state, array in zip(states, arrays, strict=True):
            state[...] = np.asarray(array)
    for seed in range(3):
        x = floats(6, seed=seed)
        for got, want in zip(fast(*states, x), function(*arrays, x), strict=True):
            assert_close(got.numpy(), np.asarray(want))
        for state, array in zip(states, arrays, strict=True):
            assert_close(state.numpy(), np.asarray(array))


@pytest.mark.parametrize("dtype", ["float16", "int64", "uint8", "bool"])
def test_a_state_works_outside_jit(dtype):
    state, want = texelrt.State((3, 5), dtype), np.zeros((3, 5), dtype)
    state[1] = want[1] = np.arange(5)
    kept = state[...]
    state[1:, 3] = want[1:, 3] = 0
    state[0, 1] = want[0, 1] = 1
    assert_close(np.asarray(copy.deepcopy(state)), want)
    assert_close(kept[1].numpy(), np.arange(5).astype(dtype))
    assert int(xp.count_nonzero(state)) == np.count_nonzero(want)
    state.reset()
    assert not state.numpy().any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_from_data_that_is_out_of_range_changes_nothing(backend):
    count, table = texelrt.State((), "int32"), texelrt.State((4, 2))

    def put(places):
        count[...] += 1
        table[places] = 1.0

    fast = jit(put, backend)
    fast(np.array([1, 2]))
    with pytest.raises(texelrt.InputError, match="out of range"):
        fast(np.array([0, 4]))
    assert (count.numpy(), table.numpy()[:, 0].tolist()) == (1, [0, 1, 1, 0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failed_run_leaves_a_state_as_it_was_or_unreadable(backend):
    state, table = texelrt.State((2, 8)), floats(5, 8)

    def look_up(token):
        state[0] = xp.asarray(table)[token][0]

    fast = jit(look_up, backend)
    fast(np.array([3]))
    with pytest.raises(texelrt.InputError, match="out of range"):
        fast(np.array([5]))
    if backend == "gl":
        return assert_close(state.numpy()[0], table[3])
    for use in (state.numpy, lambda: state[0], lambda: fast(np.array([1]))):
        with pytest.raises(texelrt.TexelError, match="reset"):
            use()
    state.reset()
    fast(np.array([1]))
    assert_close(state.numpy()[0], table[1])


@pytest.mark.parametrize("reads_old", [False, True])
def test_an_overflow_is_run_again_only_where_that_is_safe(reads_old):
    state, weight, x = texelrt.State((8, 16)), np.eye(16, dtype=np.float32) * 1024, np.ones((8, 16))

    def step(x):
        state[...] = (x @ weight) @ (weight / 2**20) + (state[...] if reads_old else 0)

    fast = jit(step, "vulkan", precision="f16")
    if reads_old:
        with pytest.raises(texelrt.TexelError, match="cannot be repeated"):
            fast(x * 128)
        state.reset()
        fast(x * 128)
    else:
        with pytest.warns(UserWarning, match="too large for f16"):
            fast(x * 128)
    assert (state.numpy() == 128).all()


def test_profiling_writes_once():
    state = texelrt.State(64)
    profile = jit(lambda x: state.__iadd__(x), "vulkan").profile(floats(64))
    assert profile.kernels
    assert_close(state.numpy(), floats(64))


def test_a_state_moves_between_back_ends():
    state = texelrt.State((3, 4))
    for at, backend in enumerate(BACKENDS):
        total = jit(append, backend)(state, floats(3, 4)[at], at)
    assert_close(total.numpy(), floats(3, 4).sum(axis=0))


def test_mistakes_are_named():
    state = texelrt.State((3, 4))
    with pytest.raises(texelrt.InputError, match="float64"):
        texelrt.State(3, "float64")
    with pytest.raises(texelrt.InputError, match="broadcast"):
        state[0] = floats(3)
    with pytest.raises(texelrt.InputError, match="two ways"):
        texelrt.jit(lambda other: other[0] + state[0])(state)
    with pytest.raises(texelrt.InputError, match="outside"):
        texelrt.jit(lambda: texelrt.State(3))()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_large_state_starts_as_zeros_in_memory_that_was_used(backend):
    with jit(lambda state, x: state.__setitem__(..., state + x) or state.max(), backend) as add:
        for _ in range(2):
            state = texelrt.State((301, 499))
            assert float(add(state, np.float32([3]))) == 3
            assert (state.numpy() == 3).all()
            del state
