"""What people see of shaders: their source, their failures, progress, and their times."""

import io
import json
import re
import sys

import pytest
from support.gpu_tools import floats, open_session
from support.graph_tools import normal, parse

from texelrt import DeviceError, OptionError, flags
from texelrt.backends import shaders
from texelrt.backends.base import Options
from texelrt.backends.vulkan import pipelines
from texelrt.shader.builder import Builder

TWO = parse("g (float[n] x) => (float[n] y, float[n] z) { y = Relu (x)  z = Add (x, x) }")
FEEDS = {"x": floats(8)}


def printed(capsys, words, **options):
    with open_session(TWO, print_shader=words, **options) as session:
        for size in (8, 8, 12):
            session.run(None, {"x": floats(size)})
    out, err = capsys.readouterr()
    return re.findall(r"^// ==== (\w+)_[0-9a-f]+ ====$", out, re.MULTILINE), out, err


@pytest.mark.parametrize(
    ("words", "count"),
    [("", 0), ("ALL", 2), ("all,relu", 2), ("Relu", 1), (" relu , ,", 1), ("relu, BINARY_add", 2)],
)
def test_words_select_shaders_and_each_prints_once(capsys, words, count):
    keys, _, err = printed(capsys, words)
    assert len(keys) == len(set(keys)) == count and err == ""
    assert count != 1 or "relu" in keys[0]


def test_every_back_end_prints_source(capsys, config):
    keys, out, _ = printed(capsys, "relu", **config)
    assert any("relu" in key for key in keys) and "main(" in out


def test_shaders_from_the_disk_cache_print_alike(capsys, tmp_path):
    first, second = (printed(capsys, "all", cache_dir=tmp_path) for _ in range(2))
    assert first == second and len(first[0]) == 2


def test_a_word_that_matches_nothing_gets_one_hint(capsys):
    keys, _, err = printed(capsys, "relu,conv")
    assert len(keys) == 1 and err.count("no key holds 'conv'.") == 1 and "binary_add" in err


def test_a_failed_compile_shows_the_message_and_numbered_source(monkeypatch):
    def refuse(*arguments):
        raise DeviceError("the driver said no")

    with open_session(TWO) as session:
        with monkeypatch.context() as patch, pytest.raises(DeviceError) as failure:
            patch.setattr(pipelines, "_pipeline", refuse)
            session.run(None, FEEDS)
        assert re.search(r"(relu|add)_\w+ did not compile: the driver said no", str(failure.value))
        assert re.search(r"^ +\d+ \| main\(\) \{$", failure.value.__notes__[0], re.MULTILINE)
        assert (session.run(None, FEEDS)[1] == 2 * FEEDS["x"]).all()


@pytest.mark.parametrize(
    ("terminal", "patience", "shown"), [(True, -1, True), (False, -1, False), (True, 1e9, False)]
)
def test_only_a_long_wait_on_a_terminal_gets_a_bar(monkeypatch, terminal, patience, shown):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(shaders, "_PATIENCE", patience)
    options = Options(flags.resolve(), half=False)
    store = shaders.ShaderStore(options, lambda shader: shader.words)
    store.prepare(Builder(1).finish(word, 0) for word in "abcd")
    assert ("Compiling shaders" in screen.getvalue()) == shown
    assert options.stats.shaders_compiled == len(store.compiled) == 4


def test_a_profile_counts_work_and_makes_a_table_and_a_trace(tmp_path):
    text = """g (float[n, 64] x) => (float[n, 32] y, float[n, 64] z) {
        ["a \\"product\\""] y = MatMul (x, w)  z = Relu (x) }"""
    with open_session(parse(text, w=normal(64, 32))) as session:
        profile = session.profile({"x": floats(10, 64)})
    (product,) = (kernel for kernel in profile.kernels if "matmul" in kernel.key)
    assert (product.flops, product.bytes) == (2 * 10 * 64 * 32, 4 * (640 + 64 * 32 + 320))
    (row,) = (line for line in str(profile).splitlines() if product.key in line)
    assert float(row.split()[0]) == pytest.approx(product.seconds * 1e3, abs=1e-4)
    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first, second = (event for event in events if event["ph"] == "X")
    assert first["ts"] == 0 < first["dur"] == second["ts"]
    (event,) = (event for event in events if event["name"] == product.key)
    assert event["args"]["nodes"] == ["MatMul 'a \"product\"'"]
    with pytest.raises(OptionError, match="cannot write"):
        profile.write_trace(tmp_path)
