"""Resident tensors are used where they lie, and a decoder's cache grows in place."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import assert_close, expected, floats, model_of, open_session
from support.graph_tools import parse

BACKENDS = ["vulkan", "webgpu"]
APPEND = parse(
    """g (float[2, 3, n, 8] past, float[2, 3, m, 8] x)
        => (float[2, 3, k, 8] present, float[2, 3, 1, 8] sums) {
        row = Neg (x)
        present = Concat <axis = 2> (past, row)
        sums = ReduceSum (present, two)
    }""",
    two=np.array([2]),
)


def grow(session, past, x):
    return session.run(None, {"past": past, "x": x}, on_device=["present"])


@pytest.mark.parametrize("backend", [*BACKENDS, "gl"])
def test_a_present_grows_in_the_memory_of_its_past(backend):
    rows, moved = floats(2, 3, 520, 8), []
    # A plan from the background would add a recording, or not, by when it came.
    with open_session(APPEND, backend=backend, replan=False) as session:
        past, _ = grow(session, rows[:, :, :0], rows[:, :, :3])
        for at in range(3, 520):
            before = session.stats.bytes_moved
            past, sums = grow(session, past, rows[:, :, at : at + 1])
            moved.append(session.stats.bytes_moved - before)
        assert_close(sums, -rows.sum(axis=2, keepdims=True), atol=1e-4)
        assert_close(past.numpy(), -rows)
        if backend != "gl":
            assert sum(size > moved[1] for size in moved) == 2
            assert session.stats.recordings <= 6


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tensor_stays_as_it_was_when_two_presents_follow_it(backend):
    a, b, c, d = (floats(2, 3, 2, 8, seed=seed) for seed in range(4))
    with open_session(APPEND, backend=backend) as session:
        past, _ = grow(session, grow(session, a[:, :, :0], a)[0], b)
        first, second = (grow(session, past, x)[0] for x in (c, d))
        longer, _ = grow(session, first, d)
        on_host = session.run(None, {"past": second, "x": c})[0]
    for got, parts in [(past, "ab"), (first, "abc"), (second, "abd"), (longer, "abcd")]:
        want = -np.concatenate([{"a": a, "b": b, "c": c, "d": d}[x] for x in parts], axis=2)
        assert_close(got.numpy(), want)
        assert_close((got * 2).numpy(), want * 2)
    assert_close(on_host, -np.concatenate([a, b, d, c], axis=2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_grouped_attention_appends_only_where_its_rows_follow_the_past(backend):
    def feeds(count, lasts, total):
        parts = {name: floats(2, count, 16, seed=total + at) for at, name in enumerate("qkv")}
        return parts | {"lasts": np.int32(lasts), "total": np.array(total, np.int32)}

    inputs, outputs = ["q", "k", "v", "keys", "values", "lasts", "total"], ["y", "k1", "v1"]
    options = {"domain": "com.microsoft", "num_heads": 2, "kv_num_heads": 2}
    node = make_node("GroupQueryAttention", inputs, outputs, **options)
    want = got = dict.fromkeys(["keys", "values"], floats(2, 2, 0, 8))
    shapes = dict.fromkeys("qkv", (2, "n", 16)) | dict.fromkeys(want, (2, 2, "past", 8))
    model = model_of([node], feeds(3, [2, 2], 3) | want, outputs, shapes=shapes)
    steps = [feeds(3, [2, 2], 3), feeds(1, [3, 3], 4), feeds(1, [4, 4], 5), feeds(1, [5, 2], 6)]
    seen = []
    with open_session(model, backend=backend) as session:
        for step in steps:
            results, right = (
                session.run(None, step | got, on_device=True),
                expected(model, step | want),
            )
            seen += zip(results, right, strict=True)
            got, want = (dict(zip(want, x[1:], strict=True)) for x in (results, right))
    for tensor, array in seen:
        assert_close(tensor.numpy(), array)


@pytest.mark.parametrize("backend", BACKENDS)
def test_resident_inputs_and_outputs_are_not_copied(backend):
    x = floats(2**16)
    with open_session(
        parse("g (float[n] x) => (float[n] y) { y = Neg (x) }"), backend=backend
    ) as s:
        y = x
        for count in range(21):
            before = s.stats
            (y,) = s.run(None, {"x": y}, on_device=True)
            assert not count or s.stats.bytes_moved - before.bytes_moved == x.nbytes
        assert s.stats.recordings <= 4
    assert_close(y.numpy(), -x)
