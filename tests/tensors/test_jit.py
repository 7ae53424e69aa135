import collections
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from support.gpu_tools import assert_close, floats

import texelrt
import texelrt.numpy as xp
from texelrt import InputError, Tensor
from texelrt import functional as F


def jit(function, **options):
    return texelrt.jit(function, **{"backend": "vulkan", "strict": True, **options})


def counted(function):
    def counting(*args, **kwargs):
        counting.calls += 1
        return function(*args, **kwargs)

    counting.calls = 0
    return counting


@pytest.mark.parametrize("name", ["abs", "tanh"])
def test_sixty_ops_are_one_dispatch_for_any_shape(config, name):
    def chain(x, y):
        for _ in range(20):
            x = getattr(x.__array_namespace__(), name)(x * 0.75) - y
        return x

    function = counted(chain)
    fast = jit(function, **config)
    for step, shape in enumerate([(8, 36), (4, 20), (12, 44)]):
        x, y = floats(*shape), floats(*shape, seed=1)
        assert_close(fast(x, y).numpy(), chain(x, y))
        assert fast.stats.dispatches == 1 or config.get("storage") == "texture"
        first = fast.stats if step == 0 else first  # noqa: F821
    assert (function.calls, fast.stats.shaders_compiled) == (1, first.shaders_compiled)


def test_an_int_that_sizes_or_indexes_is_data(config):
    def window(x, at, xp):
        part = x[at : at + 2] * x[at] + xp.arange(at, at + 2, dtype="int32")[:, None]
        return part + x[: at + 1].sum(axis=0) / (at + 1)

    function = counted(window)
    fast, x = jit(function, **config), floats(9, 4)
    for at in (0, 1, 5, 7):
        assert_close(fast(x, at, xp).numpy(), window(x, at, np).astype(np.float32))
    assert (function.calls, fast.stats.plans_built) == (1, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * 2 if n > 3 else x - 1,
        lambda x, n: sum(x * step for step in range(n + 1)),
        lambda x, n: x * n**0.5 + {2: 1.0}.get(n, 0.0),
        lambda x, n: x * ((n - 4) // 3 + (n - 4) % 3) + float(n * 2**40 % 7),
        lambda x, n: x + np.arange(n + 1, dtype=np.float32).sum() + len(x),
        lambda x, n: x.reshape(x.shape[0] * 2, -1)[-n:, : n % 2 + 1] / x.size,
        lambda x, n: x[n - 9 :: -1],
    ],
)
def test_any_use_of_an_int_gives_what_python_does(function):
    fast = jit(function)
    for rows, n in [(3, 2), (3, 5), (5, 0), (3, 2), (4, -1 % 7)]:
        assert_close(fast(floats(rows, 4), n).numpy(), function(floats(rows, 4), n))


def test_arguments_and_results_nest():
    Pair = collections.namedtuple("Pair", "low high")

    def function(parts, *, scale, mode="sum"):
        total = parts["a"] + parts["rest"][0] * scale if mode == "sum" else parts["a"]
        return {"pair": Pair(total.min(), [total]), "rows": total.shape[0] * 2, "mode": mode}

    fast, a = jit(function), floats(3, 2)
    for scale, mode in [(2.0, "sum"), (-0.5, "sum"), (np.float32(3), "sum"), (2.0, "first")]:
        parts = {"a": Tensor(a), "rest": (a.astype(np.float64), None)}
        result = fast(parts, scale=scale, mode=mode)
        want = a + a * scale if mode == "sum" else a
        assert (result["rows"], result["mode"]) == (6, mode)
        assert_close(result["pair"].high[0].numpy(), want)
        assert float(result["pair"].low) == pytest.approx(want.min())


def test_weights_are_uploaded_once_and_not_copied(tmp_path):
    path = tmp_path / "weights"
    np.tile(floats(16, 2048), (320, 1)).tofile(path)
    w = np.memmap(path, np.float32, "r", shape=(5120, 2048))
    fast = jit(lambda x, negate: -(x @ w.T) if negate else x @ w.T)
    x = floats(1, 2048)
    tracemalloc.start()
    y = fast.numpy(x, False)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    held = fast.stats.device_bytes
    assert_close(y, x @ w.T, atol=1e-3)
    assert_close(fast.numpy(x, True), -y)
    assert kept < w.nbytes / 4 and fast.stats.device_bytes < held + w.nbytes / 4


def test_results_share_no_memory_with_arguments_or_weights():
    x, w = floats(3), floats(4)
    results = jit(lambda x: (x, w, xp.asarray(w)))(x)
    x[:] = w[:] = 0
    for result, size in zip(results, (3, 4, 4), strict=True):
        assert_close(result.numpy(), floats(size))


def test_closed_over_tensors_methods_ops_and_other_jitted_functions():
    class Layer:
        def __init__(self, seed):
            with F.using("vulkan"):
                self.w = Tensor(floats(40, 8, seed=seed)) * 1

        @texelrt.jit(backend="vulkan", strict=True)
        def __call__(self, x):
            return F.relu(F.reshape(x, [x.shape[0], -1]) @ self.w)

    first, second, x = Layer(0), Layer(1), floats(3, 5, 8)
    want = [np.maximum(x.reshape(3, 40) @ floats(40, 8, seed=seed), 0) for seed in (0, 1)]
    assert_close(first(x).numpy(), want[0])
    assert_close(second(x).numpy(), want[1])
    both = jit(lambda x: first(x) - second(x))
    assert_close(both(x).numpy(), want[0] - want[1])


@pytest.mark.parametrize("backend", ["vulkan", pytest.param("gl", marks=pytest.mark.models)])
def test_a_recurrent_layer_of_any_length(backend):
    w, r = floats(1, 4, 3), floats(1, 4, 4) / 4
    fast = jit(lambda x: F.rnn(x, w, r, hidden_size=4)[-1, 0], backend=backend)
    for length in (40, 45):
        x, hidden = floats(length, 2, 3), np.zeros((2, 4), np.float32)
        for row in x:
            hidden = np.tanh(row @ w[0].T + hidden @ r[0].T)
        assert_close(fast(x).numpy(), hidden)


def test_sizes_that_data_decides():
    def function(x):
        kept = x[x[:, 0] > 0]
        return kept[:2, 1] * 2, kept.mean(axis=0), kept.shape[0]

    fast = jit(function)
    for x in (floats(7, 2), floats(20, 2), np.float32([[1, 2], [-1, 3]])):
        for got, want in zip(fast.numpy(x), function(x), strict=True):
            assert_close(got, np.asarray(want))
    assert np.isnan(fast.numpy(-np.ones((3, 2)))[1]).all()


@pytest.mark.parametrize(
    "function, cause",
    [
        (lambda x: x if x.sum() > 0 else -x, "no values while.*where"),
        (lambda x: float(x[0]), "no values while"),
        (lambda x: np.exp(x), "texelrt.numpy's"),
        (lambda x: x[: x.argmax()], "no values while"),
        (lambda x: range(x[x > 0].shape[0]), "depends on the values"),
        (lambda x: F.reshape(x, x.astype("int64")), "depends on the values"),
        (lambda x: x + floats(5), "broadcast"),
        (lambda x: x[3], "out of range"),
    ],
)
def test_a_wrong_function_names_the_cause(function, cause):
    with pytest.raises(InputError, match=cause):
        jit(function)(floats(3))
    assert (Tensor([1.0]) + 1).tolist() == [2]  # the trace is over


def test_other_mistakes():
    kept = []
    fast = jit(lambda x, other=None: kept.append(x + 1) or x)
    fast(floats(3))
    for use in (lambda: kept[0] * 2, kept[0].numpy, lambda: jit(lambda x: x + kept[0])(floats(3))):
        with pytest.raises(InputError, match="no meaning outside"):
            use()
    with pytest.raises(InputError, match="can be hashed"):
        fast(floats(3), {1, 2})
    with pytest.raises(texelrt.OptionError, match="did you mean 'print_shader'"):
        texelrt.jit(print_shaders="all")
    fast.close()
    with pytest.raises(texelrt.TexelError, match="closed"):
        fast(floats(3))


def test_traces_are_bounded_and_threads_share_them():
    fast, x, results = jit(lambda x, name: x + 1), floats(200), {}

    def work(thread):
        results[thread] = [fast.numpy(x * thread, str(step)) for step in range(20)]

    threads = [threading.Thread(target=work, args=(thread,)) for thread in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for thread in range(2):
        assert_close(np.stack(results[thread]), np.tile(x * thread + 1, (20, 1)))
    assert len(fast._kept) <= 16


def test_the_host_back_end_runs_it_too():
    def function(x, n):
        return (x[n:].reshape(x.shape[0] - n, 2, -1) * n).sum(axis=1)

    assert_close(
        texelrt.jit(function, backend="host")(floats(5, 4), 2).numpy(), function(floats(5, 4), 2)
    )


def test_a_long_chain_with_shortcuts_stays_within_pythons_stack():
    def chain(x):
        for _ in range(100):
            x = x.__array_namespace__().tanh(x) + x
        return x

    x = floats(4, 64)
    assert_close(jit(chain, backend="vulkan", strict=True)(x).numpy(), chain(x))


def test_a_long_chain_compiles_for_a_caller_that_is_deep_in_the_stack():
    def chain(x):
        for _ in range(170):
            x = x.__array_namespace__().maximum(x, 0.5)
        return x

    def nested(depth):
        return nested(depth - 1) if depth else jit(chain, cache_dir="")(x).numpy()

    x, limit = floats(8), sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    try:
        assert_close(nested(400), chain(x))
    finally:
        sys.setrecursionlimit(limit)
