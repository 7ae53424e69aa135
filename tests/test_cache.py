"""The disk cache: a second start compiles nothing, and a bad cache costs only time."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.gpu_tools import check, expected, floats, open_session, relative_error
from support.graph_tools import parse
from support.small_models import encoder, sentences

from texelrt import cache as cache_module
from texelrt.backends.vulkan import pipelines
from texelrt.cache import DiskCache
from texelrt.errors import InputError
from texelrt.kernels.compute import ComputeTarget

RELU = parse("g (float[n] x) => (float[n] y) { y = Relu (x) }")
# Its shapes after the first show that a saved plan has kept its guards.
START = """
import sys
from support.gpu_tools import expected, open_session, relative_error
from support.small_models import encoder, sentences
from texelrt.kernels.compute import ComputeTarget
from texelrt.runtime.trace import Tracer

if sys.argv[2] == "warm":
    del ComputeTarget.schedule, Tracer.step
with open_session(encoder(), cache_dir=sys.argv[1]) as session:
    for feeds in (sentences(2, 8), sentences(3, 5), sentences(1, 70)):
        assert relative_error(session.run(None, feeds)[0], expected(encoder(), feeds)[0]) < 1e-4
    print(session.stats.shaders_compiled, session.stats.plans_built)
"""


def compiled(folder, **options):
    return check(RELU, {"x": floats(9)}, cache_dir=folder, **options).shaders_compiled


def test_a_second_process_traces_plans_and_compiles_nothing(tmp_path):
    def start(kind):
        command = [sys.executable, "-c", START, tmp_path, kind]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "random"}
        return list(map(int, subprocess.check_output(command, env=env, timeout=300).split()))

    shaders, plans = start("cold")
    assert shaders > 5 and plans > 0
    assert start("warm") == [0, 0]


def test_a_saved_plan_serves_other_shapes_on_every_back_end(tmp_path, config):
    model, plans = encoder(), []
    for feeds in (sentences(2, 8), sentences(2, 7)):
        with open_session(model, cache_dir=tmp_path, **config) as session:
            assert relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < 1e-4
            plans.append(session.stats.plans_built)
            assert session.profile(feeds).kernels
    assert plans == [1, 0]


def test_a_saved_plan_belongs_to_its_weights_and_to_the_values_that_it_read(tmp_path):
    """One weight is read through a view, and the other is folded."""
    text = """g (float[n, 80] x, float16 limit) => (float[] y, float[] z) {
        turned = Transpose (w)
        folded = Exp (bias)
        y = Gemm (x, turned, folded)
        one = Constant <value = float {1}> ()
        wide = Cast <to = 1> (limit)
        z = Range (one, wide, one)
    }"""
    w, bias, plans = floats(70, 80), floats(70), []
    changed = w.copy()
    changed[69, 79] += 1
    for weights in [(w, bias, 2), (w, bias, 2), (changed, bias, 2), (w, -bias, 2), (w, bias, 3)]:
        model = parse(text, w=weights[0], bias=weights[1])
        feeds = {"x": floats(3, 80), "limit": np.array(weights[2], np.float16)}
        plans.append(check(model, feeds, cache_dir=tmp_path).plans_built)
    assert plans == [1, 0, 1, 1, 1]


def test_saved_programs_make_the_same_shaders(tmp_path, monkeypatch, capsys):
    """As when the driver changes: the programs are found, and the pipelines are not."""
    model, feeds, runs = encoder(), sentences(2, 8), []
    for _ in range(2):
        with open_session(model, cache_dir=tmp_path, print_shader="all") as session:
            assert relative_error(session.run(None, feeds)[0], expected(model, feeds)[0]) < 1e-4
            runs.append((session.stats.shaders_compiled, capsys.readouterr().out))
        monkeypatch.setattr(ComputeTarget, "schedule", None)
        monkeypatch.setattr(pipelines, "code_digest", lambda: "another")
    assert runs[0] == runs[1] and runs[0][0] > 5


def test_a_saved_program_still_reports_a_bad_index(tmp_path):
    model = parse("g (float[4, 4] x, int64[n, m] at) => (float[] y) { y = Gather (x, at) }")
    for shaders in (1, 0):
        with open_session(model, cache_dir=tmp_path) as session:
            with pytest.raises(InputError, match="Gather"):
                session.run(None, {"x": floats(4, 4), "at": np.array([[0, 9]])})
            assert session.stats.shaders_compiled == shaders


def test_other_settings_and_other_code_do_not_share_entries(tmp_path, monkeypatch):
    assert [compiled(tmp_path), compiled(tmp_path)] == [1, 0]
    assert compiled(tmp_path, shape_uniforms=False) == 1
    monkeypatch.setattr("texelrt.__version__", "99")
    monkeypatch.setattr(pipelines, "code_digest", cache_module.code_digest.__wrapped__)
    assert compiled(tmp_path) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_cache_is_replaced(tmp_path, damage):
    compiled(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [compiled(tmp_path), compiled(tmp_path)] == [1, 0]


def test_a_cache_that_cannot_be_written_is_still_read(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError  # root may write to any folder, so its mode would not do

    compiled(tmp_path)
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [compiled(tmp_path), compiled(tmp_path, shape_uniforms=False)] == [0, 1]
    assert set(tmp_path.iterdir()) == before


def test_a_file_in_place_of_the_folder_and_no_folder_keep_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    assert [compiled(folder) for folder in ("file", "file", "", "")] == [1] * 4
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_entry_under_another_name_is_not_believed(tmp_path):
    cache = DiskCache(str(tmp_path))
    cache.put("a", b"1")
    cache.put("b", b"2")
    first, second = tmp_path.iterdir()
    first.replace(second)
    assert cache.get("a") is cache.get("b") is None


def test_the_least_recently_used_go_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(20_000))
    cache = DiskCache(str(tmp_path), most_bytes=10_000)
    for number in range(30):
        cache.put(str(number), bytes([number]) * 1000)
        for path in tmp_path.iterdir():  # ages them, whatever the clock's resolution
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert cache.get("0") == bytes(1000)
        assert sum(path.stat().st_size for path in tmp_path.glob("*.texelrt")) <= 10_000
    assert cache.get("1") is None and cache.get("29") and (tmp_path / "notes.txt").exists()


def test_readers_see_whole_values_while_others_write(tmp_path):
    values = [bytes([number]) * 200_000 for number in range(4)]

    def work(value):
        cache = DiskCache(str(tmp_path))
        for _ in range(25):
            cache.put("key", value)
            assert cache.get("key") in values

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, values))
    assert len(list(tmp_path.iterdir())) == 1
