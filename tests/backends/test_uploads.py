"""Large inputs and outputs: threads copy them, and kernels start before all are written."""

import numpy as np
import pytest
from support.gpu_tools import assert_close, expected, floats, open_session
from support.graph_tools import parse

import texelrt
from texelrt.backends import pace, phases
from texelrt.backends.placing import Placing
from texelrt.plan import work

# Each product waits for the one before, and reads an input of its own.
CHAIN = parse(
    """g (float[4, n] x, float[n, 8] a, float[8, n] b, float[n, 8] c, int32[2] at)
        => (float[2, 8] y) {
        p = MatMul (x, a)  q = MatMul (p, b)  r = MatMul (q, c)  y = Gather (r, at)
    }"""
)


def feeds(n, seed):
    shapes = {"x": (4, n), "a": (n, 8), "b": (8, n), "c": (n, 8)}
    made = {
        name: floats(*shape, seed=seed + at) / 4 for at, (name, shape) in enumerate(shapes.items())
    }
    return made | {"at": np.int32([3, seed % 4])}


def submits(session, given, resident=()):
    want, before = expected(CHAIN, given)[0], session.stats.submits
    given = given | {name: texelrt.Tensor(given[name]) for name in resident}
    assert_close(session.run(None, given)[0], want, atol=1e-4)
    return session.stats.submits - before


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setattr(phases, "LEAST_BYTES", 1024)
    with open_session(CHAIN) as session:
        if not session._context.engine._gpu.maps_device_memory:
            pytest.skip("this device's shaders do not read what the host writes")
        submits(session, feeds(48, 0))
        yield session


def test_later_inputs_are_written_after_the_first_kernels_start(session, monkeypatch):
    stage, seen, before = Placing.stage, [], session.stats.submits

    def noted(placing, given, chosen):
        seen.append((session.stats.submits - before, sum(given[at].nbytes for at in chosen)))
        stage(placing, given, chosen)

    with monkeypatch.context() as patch:
        patch.setattr(Placing, "stage", noted)
        submits(session, feeds(48, 1))
    assert seen == [(0, 768 + 1536), (1, 1536), (2, 1536 + 8)]
    assert [submits(session, feeds(n, n)) for n in (40, 48, 12, 36)] == [3, 3, 1, 3]
    for seed, (n, resident) in enumerate([(60, ""), (60, "b"), (44, "xc"), (48, "")]):
        submits(session, feeds(n, seed), resident)
    with pytest.raises(texelrt.InputError, match="out of range"):
        session.run(None, feeds(48, 0) | {"at": np.int32([0, 4])})


def test_an_exception_between_phases_spoils_no_later_run(session, monkeypatch):
    stage = Placing.stage

    def interrupted(placing, given, chosen):
        if 0 not in chosen:
            raise KeyboardInterrupt
        stage(placing, given, chosen)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Placing, "stage", interrupted)
        session.run(None, feeds(48, 1))
    assert submits(session, feeds(48, 2)) == 3


def test_a_long_run_in_parts_gets_all_its_inputs(monkeypatch):
    monkeypatch.setattr(phases, "LEAST_BYTES", 1024)
    monkeypatch.setattr(work, "dispatch_budget", lambda capabilities: 8000)
    monkeypatch.setattr(pace, "SUBMIT_SECONDS", 0)
    with open_session(CHAIN) as session:
        assert min(submits(session, feeds(48, seed)) for seed in (1, 2)) > 1


@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
def test_megabytes_go_both_ways(backend):
    model = parse("g (float[n, 3] x) => (float[n, 3] y) { y = Neg (x) }")
    with open_session(model, backend=backend) as session:
        for rows in (400_001, 180_003):
            (y,) = session.run(None, {"x": floats(rows, 3)})
            np.testing.assert_array_equal(y, -floats(rows, 3))
            assert y.flags.owndata and y.flags.writeable


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
@pytest.mark.parametrize(("precision", "dispatches"), [("f32", 1), ("f16", 2)])
def test_a_large_output_of_halves_whose_rows_have_any_length(backend, precision, dispatches):
    """The host rounds it in threads, or under f16 the device does."""
    model = parse("g (float16[3, n] x, float16[3, 1] k) => (float16[3, n] y) { y = Mul (x, k) }")
    with open_session(model, backend=backend, precision=precision) as session:
        for width in 2**18 + 1, 2**18 + 2:
            x, k = floats(3, width).astype(np.float16), np.float16([[2], [-4], [2**15]])
            (got,) = session.run(None, {"x": x, "k": k})
            np.testing.assert_array_equal(got, x * k, strict=True)
            assert session.stats.dispatches == dispatches
