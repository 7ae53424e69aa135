"""What an export writes and refuses. None of this needs a browser."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from support.gpu_tools import floats
from support.graph_tools import parse

import texelrt
from texelrt import backends
from texelrt.cli import main
from texelrt.web import export, writing

SCALE = parse("g (float[n, 8] x) => (float[] y) { y = Mul (x, w) }", w=floats(8))
PRODUCT = "g (float[1, 64] x) => (float[] y) { y = MatMul (x, w) }"


def contents(folder):
    return {p.relative_to(folder): p.is_dir() or p.read_bytes() for p in folder.rglob("*")}


def manifest(folder):
    return json.loads((folder / "model.json").read_text())


def downloads(model, folder, **options):
    texelrt.export_web(model, folder, **options)
    bundles = manifest(folder)["backends"].values()
    return np.array([sum(piece["bytes"] for piece in bundle["pieces"]) for bundle in bundles])


def test_the_command_needs_no_device(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(backends, "backend_module", None)
    monkeypatch.chdir(tmp_path)
    Path("scale.onnx").write_bytes(SCALE.SerializeToString())
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "scale.onnx"), "--web", "a/site", "--dim", "n=2..9:2"])
    assert "webgl: a visitor downloads" in capsys.readouterr().out
    written = manifest(site := Path("a/site"))
    assert written["sizes"] == [{"name": "n", "low": 2, "high": 8, "step": 2}]
    assert written["outputs"] == [{"name": "y", "type": "float32", "shape": ["n", 8]}]
    assert {"index.html", "texelrt.js", "texelrt.d.ts"} < {path.name for path in site.iterdir()}
    assert str(tmp_path) not in json.dumps(written)
    for wrong in ("n=9..2", "n=1...4", "n=-1", "n=1..4:0"):
        with pytest.raises(SystemExit, match="1"):
            main(["export", "scale.onnx", "--web", "b", "--dim", wrong])
        assert "LOW..HIGH" in capsys.readouterr().err


def test_the_player_is_small_and_stands_alone():
    player = export.player()
    assert len(gzip.compress(player.encode())) < 25_000
    assert "import " not in player and f"const VERSIONS = [1, {export.VERSION}];" in player


def test_halves_and_quantized_weights_stay_narrow(tmp_path):
    model, whole = parse(PRODUCT, w=floats(64, 256)), 4 * 64 * 256
    assert (downloads(model, tmp_path) == whole).all()
    assert (downloads(model, tmp_path, precision="f16") == whole // 2).all()
    text = PRODUCT.replace("y = ", "w = DequantizeLinear (codes, scale)\n y = ")
    model = parse(text, codes=(floats(64, 256) * 20).astype(np.int8), scale=np.float32(0.1))
    assert (downloads(model, tmp_path) == whole // 4).all()


def test_weights_are_cut_into_files(tmp_path, monkeypatch, site, backend):
    monkeypatch.setattr(writing, "PIECE_BYTES", 5000)
    weight, x = floats(64, 50), floats(1, 64)
    sizes = [p.stat().st_size for p in site.open(parse(PRODUCT, w=weight), backend).glob("*/*.bin")]
    assert len(sizes) == 3 and max(sizes) <= 5008
    np.testing.assert_allclose(site.run({"x": x})["y"], x @ weight, atol=1e-4)


def test_only_an_export_is_replaced_and_only_by_a_whole_one(tmp_path, monkeypatch):
    (tmp_path / "model.json").write_text('{"format": "layers-model"}')
    before = contents(tmp_path)
    for folder, message in [(tmp_path, "is no export"), (tmp_path / "model.json", "cannot write")]:
        with pytest.raises(texelrt.OptionError, match=message):
            texelrt.export_web(SCALE, folder, {"n": 1})
    assert contents(tmp_path) == before
    texelrt.export_web(SCALE, folder := tmp_path / "site", {"n": 1})
    (folder / "data" / "mine.bin").write_text("mine")
    before, other = contents(folder), parse(PRODUCT, w=floats(64, 2))
    with monkeypatch.context() as patch:
        patch.setattr(export, "player", lambda: (_ for _ in ()).throw(KeyboardInterrupt))
        for target in (folder, tmp_path / "new"):
            with pytest.raises(KeyboardInterrupt):
                texelrt.export_web(other, target)
    assert contents(folder) == before and not (tmp_path / "new").exists()
    for target in (folder, tmp_path / "new"):
        texelrt.export_web(other, target)
    assert contents(folder) == contents(tmp_path / "new") | {Path("data/mine.bin"): b"mine"}


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({}, "leaves 'n' open.*--dim n=1..8"),
        ({"m": 1}, "no open size 'm'"),
        ({"n": (3, 1)}, "from a low to a high"),
        ({"n": 1.5}, "takes a size"),
        ({"n": (1, 2**25)}, "give one a step"),
        ({"n": 2**30}, "the limit is"),
    ],
)
def test_wrong_ranges_are_named(tmp_path, dims, message):
    with pytest.raises(texelrt.OptionError, match=message):
        texelrt.export_web(SCALE, tmp_path, dims)


def test_a_size_at_which_the_model_fails_is_named(tmp_path):
    model = parse("g (float[?] x) => (float[] y) { y = Reshape (x, to) }", to=np.array([2, -1]))
    with pytest.raises(texelrt.InputError, match="cannot run at x:0=3: .*Reshape"):
        texelrt.export_web(model, tmp_path, {"x:0": (2, 4)})
    texelrt.export_web(model, tmp_path, {"x:0": range(2, 9, 2)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = NonZero (x)", "NonZero 'y'.*depend on the data"),
        ("y = Reshape (x, at)", "Reshape 'y'.*depend on the data"),
        ("wide = Cast <to = 11> (x)\n y = Sqrt (wide)", r"Sqrt \('y'\).*float64"),
        (
            """y = If (flag) <then_branch = a () => (float[] p) { p = Neg (x) },
                              else_branch = b () => (float[] q) { q = Abs (x) }>""",
            "If 'y'.*depend on the data",
        ),
    ],
)
def test_what_a_browser_cannot_do_is_refused_by_name(tmp_path, body, message):
    model = parse(f"g (float[4] x, int64[2] at, bool flag) => (float[] y) {{ {body} }}")
    with pytest.raises(texelrt.UnsupportedError, match=message):
        texelrt.export_web(model, tmp_path)
    assert not contents(tmp_path)
