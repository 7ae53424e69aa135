"""A signal handler may raise, run a model or close it, between any two lines."""

import itertools
import random
import signal
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from robustness.tripwire import SOURCE, moments, tripped
from support.gpu_tools import CONFIGS, floats, open_session
from support.graph_tools import parse

import texelrt
from texelrt import functional
from texelrt.backends import buffers, pace
from texelrt.plan import work

TABLE = floats(16, 8)
# Two kernels, a weight, and an index that can be out of range.
LOOKUP = parse(
    """g (float[n, 8] x, int32[n] at) => (float[n, 8] y, float[1, 8] total) {
        rows = Gather (table, at)  y = Add (rows, x)  total = ReduceSum (y, axes) }""",
    table=TABLE,
    axes=np.array([0]),
)
_seeds = itertools.count()


def request(rows):
    """Feeds that no earlier request had, and their answers."""
    rng = np.random.default_rng(next(_seeds))
    x, at = rng.standard_normal((rows, 8), np.float32), rng.integers(0, 16, rows, np.int32)
    return {"x": x, "at": at}, [TABLE[at] + x, (TABLE[at] + x).sum(0, np.float64, keepdims=True)]


def answers(session, rows=20, on_device=False, resident_input=False):
    feeds, want = request(rows)
    if resident_input:
        feeds["x"] = texelrt.Tensor(feeds["x"])
    for got, value in zip(session.run(None, feeds, on_device=on_device), want, strict=True):
        np.testing.assert_allclose(np.asarray(got), value, 1e-4, 1e-3)


def refuses(session, rows=20):
    feeds, _ = request(rows)
    feeds["at"][-1] = 16
    with pytest.raises(texelrt.InputError, match="out of range"):
        session.run(None, feeds)


def on_another_thread(action):
    """Which a lock that was left held would stop."""
    errors = []

    def guarded():
        try:
            action()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive(), "a lock is still held"
    if errors:
        raise errors[0]


def is_sound(session, rows=20):
    on_another_thread(lambda: answers(session, rows))
    answers(session)
    refuses(session)
    answers(session, rows, on_device=True)


def repeat(session, runs):
    for _ in range(runs):
        answers(session)


# Whether each try needs a new session, what comes before, and what is interrupted.
SCENES = {
    "warm": (False, answers, answers),
    "streak": (False, lambda s: repeat(s, 17), answers),
    "streak's end": (False, lambda s: repeat(s, 17), lambda s: answers(s, 7)),
    "resident": (False, answers, lambda s: answers(s, on_device=True, resident_input=True)),
    "failing": (False, answers, refuses),
    "smaller": (False, answers, lambda s: answers(s, 7)),
    "long": (False, answers, answers),
    "larger": (True, answers, lambda s: answers(s, 90)),
    "first": (True, lambda s: None, answers),
    "first, from the cache": (True, lambda s: None, answers),
}
BACKENDS = ["vulkan", "webgpu", "gl"]


@contextmanager
def naming(moment):
    try:
        yield
    except BaseException as error:
        error.add_note(f"after {moment[0][0]}:{moment[0][1]}, visit {moment[1] + 1}")
        raise


def some(found, most):
    return random.Random(0).sample(found, min(most, len(found)))


@pytest.fixture
def options(tmp_path, monkeypatch):
    """With a disk cache, since many sessions open, and with inputs that threads copy."""
    monkeypatch.setattr(buffers, "_SHARED_COPY_BYTES", 512)
    return lambda name: {**CONFIGS[name], "cache_dir": tmp_path}


def play(monkeypatch, scene, options, most):
    fresh, before, action = SCENES[scene]
    if scene == "long":
        monkeypatch.setattr(work, "dispatch_budget", lambda capabilities: 8000)
        monkeypatch.setattr(pace, "SUBMIT_SECONDS", 0)
    if scene == "first":
        options["cache_dir"] = ""
    session = open_session(LOOKUP, **options)
    action(session)
    if fresh:
        session.close()
        session = open_session(LOOKUP, **options)
    before(session)
    chosen, came = some(moments(lambda: action(session), 1 if "first" in scene else 2), most), 0
    for moment in chosen:
        if fresh:
            session.close()
            session = open_session(LOOKUP, **options)
        with naming(moment):
            before(session)
            came += tripped(lambda: action(session), moment)  # noqa: B023
            is_sound(session, {"larger": 90, "smaller": 7}.get(scene, 20))
    session.close()
    assert came >= len(chosen) / 2


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("name", BACKENDS)
def test_an_exception_at_some_lines_of_a_run(monkeypatch, options, name, scene):
    play(monkeypatch, scene, options(name), 4 if SCENES[scene][0] else 15)


@pytest.mark.models
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("name", [*BACKENDS, "texture-width"])
def test_an_exception_at_every_line_of_a_run(monkeypatch, options, name, scene):
    play(monkeypatch, scene, options(name), sys.maxsize)


EXTENTS = [12, pytest.param(sys.maxsize, marks=pytest.mark.models, id="all")]


@pytest.mark.parametrize("most", EXTENTS)
@pytest.mark.parametrize("name", BACKENDS)
def test_a_second_exception_while_the_next_run_recovers(options, name, most):
    with open_session(LOOKUP, **options(name)) as session:
        answers(session)
        found = moments(lambda: answers(session))
        for first in some([m for m in found if m[0][0].endswith("gpu.py")], most // 4):
            tripped(lambda: refuses(session), first)
            recovery = set(moments(lambda: answers(session))).difference(found)
            for second in some(sorted(recovery), most):
                with naming(first), naming(second):
                    tripped(lambda: refuses(session), first)
                    tripped(lambda: answers(session), second)
                    is_sound(session)
            is_sound(session)


@pytest.mark.parametrize("most", EXTENTS)
@pytest.mark.parametrize("name", BACKENDS)
def test_an_exception_in_an_op_call(options, name, most):
    def call():
        x = request(40)[0]["x"]
        np.testing.assert_array_equal(functional.neg(texelrt.Tensor(x)).numpy(), -x)

    def call_there():
        with functional.using(strict=True, **options(name)):
            call()

    with functional.using(strict=True, **options(name)):
        call()
        for moment in some(moments(call), most):
            with naming(moment):
                tripped(call, moment)
                on_another_thread(call_there)
                call()
    functional.release()


@pytest.mark.parametrize("most", EXTENTS)
@pytest.mark.parametrize("name", BACKENDS)
def test_a_handler_that_runs_models(options, name, most):
    """The session that it interrupted refuses, and any other answers."""
    refusals = []

    def handler():
        answers(other, 7, on_device=True)
        try:
            answers(session)
        except texelrt.TexelError as error:
            refusals.append(str(error))

    with (
        open_session(LOOKUP, **options(name)) as session,
        open_session(LOOKUP, **options(name)) as other,
    ):
        answers(session)
        for moment in some(moments(lambda: answers(session)), most):
            with naming(moment):
                tripped(lambda: answers(session), moment, handler)
    assert refusals and all("already running on this thread" in words for words in refusals)


@pytest.mark.parametrize("most", EXTENTS)
@pytest.mark.parametrize("name", BACKENDS)
def test_a_handler_that_closes_the_session(options, name, most):
    """A run that had begun gives its answer, and then the memory goes back."""

    def run():
        try:
            answers(session)
        except texelrt.TexelError as error:
            assert "closed" in str(error)

    with open_session(LOOKUP, **options(name)) as session:
        answers(session)
        found = moments(run, 1)
    for moment in some(found, most // 3):
        with naming(moment), open_session(LOOKUP, **options(name)) as session:
            answers(session)
            if tripped(run, moment, session.close):
                assert session.stats.device_bytes == 0


@pytest.mark.parametrize("most", EXTENTS)
@pytest.mark.parametrize("name", BACKENDS)
def test_an_exception_in_close(options, name, most):
    def warm():
        session = open_session(LOOKUP, **options(name))
        answers(session)
        return session

    with warm() as other:
        for moment in some(moments(warm().close, 1), most // 3):
            with naming(moment):
                session = warm()
                tripped(session.close, moment)
                try:
                    answers(session)
                except texelrt.TexelError as error:
                    assert "closed" in str(error)
                on_another_thread(session.close)
                is_sound(other)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize("tries", [100, pytest.param(5000, marks=pytest.mark.models)])
@pytest.mark.parametrize("raised", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize("name", BACKENDS)
def test_real_signals_in_pairs(monkeypatch, options, name, raised, tries):
    """The second comes while the first unwinds."""
    rng, left, hits = random.Random(0), 0, 0

    def handler(number, frame):
        nonlocal left, hits
        if left and frame.f_code.co_filename.startswith(SOURCE):
            left, hits = left - 1, hits + 1
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-4))
            raise raised

    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    before = signal.signal(signal.SIGALRM, handler)
    try:
        with open_session(LOOKUP, **options(name)) as session:
            for at in range(tries):
                answers(session)
                feeds, left = request(20)[0], 2
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-4))
                with suppress(raised):
                    session.run(None, feeds, on_device=at % 2 == 1)
                left = 0
            is_sound(session)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert hits
