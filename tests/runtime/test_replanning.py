"""A new shape is served at once, and gets a better plan in the background."""

import gc
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.gpu_tools import assert_close, expected, floats, open_session, relative_error
from support.graph_tools import normal, parse
from support.small_models import encoder, sentences

from texelrt import DeviceError, InputError, pauses
from texelrt.runtime import program
from texelrt.runtime.loading import Loaded


def layer():
    text = "g (float[n, 128] x) => (float[n, 48] y) { y = Gemm <transB = 1> (x, w) }"
    return parse(text, w=normal(48, 128) / 11)


def run_layer(session, rows, times=1):
    x = floats(rows, 128)
    (want,) = expected(layer(), {"x": x})
    for _ in range(times):
        assert_close(session.run(None, {"x": x})[0], want)


def wait_for_planner():
    for thread in threading.enumerate():
        if thread.name == "texelrt-planner":
            thread.join()


def last_shaders(session):
    (whole,) = session._runner._programs.values()
    return [step.shader.key for step in whole._stages[0, None][0].loaded.flat.steps]


@pytest.fixture
def planners(monkeypatch):
    """For each plan that is built, whether that was in the background."""
    seen, stage = [], program.Stage

    def noted(*args):
        seen.append(pauses.in_background())
        return stage(*args)

    monkeypatch.setattr(program, "Stage", noted)
    return seen


@pytest.mark.parametrize("first", [(1, 1), (3, 1), (1, 7), (8, 300)])
def test_no_request_after_the_first_waits_for_a_plan(first, planners):
    model = encoder()
    with open_session(model, cache_dir="") as session:
        for shape in first, (1, 1), (2, 300), (1, 2), (5, 1), (16, 70), (1, 1030), (3, 9):
            feeds = sentences(*shape)
            assert relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < 1e-4
    assert planners.count(False) == 1


def test_a_plan_for_one_row_serves_a_batch(config, planners):
    with open_session(layer(), cache_dir="", **config) as session:
        for rows in 1, 37, 2:
            run_layer(session, rows)
    assert planners == [False]


@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
@pytest.mark.parametrize(("first", "later", "times"), [(1, 300, 4), (300, 1, 4), (40, 33, 16)])
def test_a_shape_gets_the_plan_of_a_fresh_session(backend, first, later, times, planners):
    with open_session(layer(), backend=backend, cache_dir="") as session:
        run_layer(session, first)
        run_layer(session, later, times - 1)
        assert planners == [False]
        run_layer(session, later)
        wait_for_planner()
        run_layer(session, later, 40)
        mine = last_shaders(session)
        assert planners == [False, True]
    with open_session(layer(), backend=backend, cache_dir="") as session:
        run_layer(session, later)
        assert mine == last_shaders(session)


def test_a_later_session_finds_the_nearest_plan_on_disk(tmp_path, planners):
    for _ in range(2):
        with open_session(layer(), cache_dir=tmp_path) as session:
            run_layer(session, 3)
            run_layer(session, 300, 4)
            wait_for_planner()
    with open_session(layer(), cache_dir=tmp_path) as session:
        run_layer(session, 300, 20)
        assert session.stats.plans_built == 0
    assert planners == [False, True, True]


def test_warmup_and_replan_false_plan_at_once(planners):
    with open_session(layer(), cache_dir="") as session:
        session.warmup({"x": (20, 128)}, {"x": (24, 128)}, {"x": (300, 128)})
    with open_session(layer(), cache_dir="", replan=False) as session:
        for rows in 20, 24, 300:
            run_layer(session, rows, 20)
    assert planners == [False] * 4


def test_closing_stops_a_plan_under_way(monkeypatch):
    started = threading.Event()

    def endless(*args):
        started.set()
        while True:
            pauses.pause()

    with open_session(layer()) as session:
        run_layer(session, 3)
        monkeypatch.setattr(program, "Stage", endless)
        run_layer(session, 300, 4)
        assert started.wait(10)
        run_layer(session, 300, 4)
    wait_for_planner()
    assert session.stats.device_bytes == 0


def test_a_better_plan_that_does_not_fit_is_left_out(monkeypatch):
    def refuse(self):
        raise DeviceError("out of memory")

    with open_session(layer(), cache_dir="") as session:
        run_layer(session, 3)
        monkeypatch.setattr(Loaded, "load", refuse)
        run_layer(session, 300, 4)
        wait_for_planner()
        run_layer(session, 300)


def test_the_planner_rests_as_long_as_it_works():
    began, used = time.perf_counter(), 0.0
    with pauses.Background().on_this_thread():
        while used < 0.05:
            start = time.perf_counter()
            np.ones(1000).sum()
            used += time.perf_counter() - start
            pauses.pause()
    assert time.perf_counter() - began > 0.07


def test_a_program_may_end_while_a_plan_is_built(tmp_path):
    (tmp_path / "layer.onnx").write_bytes(layer().SerializeToString())
    text = """if True:
        import numpy, texelrt
        session = texelrt.InferenceSession("layer.onnx", "vulkan", strict=True, cache_dir="")
        for rows in 3, 300, 300, 300, 300:
            session.run(None, {"x": numpy.ones((rows, 128), "f")})"""
    done = subprocess.run([sys.executable, "-c", text], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_background_plan_names_the_node_of_a_bad_index():
    with open_session(encoder(), cache_dir="") as session:
        for shape in (2, 3), *[(8, 40)] * 4:
            session.run(None, sentences(*shape))
        wait_for_planner()
        feeds = sentences(8, 40)
        with pytest.raises(InputError, match=r"out of range.*Gather"):
            session.run(None, feeds | {"ids": feeds["ids"] + 50})
        assert relative_error(session.run(None, feeds)[0], expected(encoder(), feeds)[0]) < 1e-4
        assert session.stats.plans_built == 2


def test_planning_leaves_the_collector_as_it_was():
    before = gc.get_threshold()
    with open_session(layer(), cache_dir="") as session:
        run_layer(session, 3)
        run_layer(session, 300, 4)
    wait_for_planner()
    assert gc.get_threshold() == before


def test_a_child_forked_meanwhile_gets_the_collector_back():
    text = """if True:
        import gc, os
        from texelrt import pauses
        before = gc.get_threshold()
        with pauses.Background().on_this_thread():
            if not os.fork():
                os._exit(gc.get_threshold() != before or pauses.in_background())
        raise SystemExit(os.wait()[1] != 0)"""
    subprocess.run([sys.executable, "-c", text], check=True)
