import os
import runpy
import time
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import assert_close, expected, floats, model_of, open_session

import texelrt

ROOT = Path(__file__).parents[2]


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")


def test_ops(capsys):
    example("ops")
    printed = capsys.readouterr().out
    assert printed.count("// ==== ") == printed.count("// ==== pool_max") == 1
    # A blur leaves a ramp as it is: the value at (2, 2) is 18, and so on.
    assert printed.endswith("[-1. 21. 23.]\n")


def test_top_five_sends_one_picture_up_and_ten_numbers_down(monkeypatch):
    from PIL import Image

    from texelrt.backends.memory import BufferArray

    nodes = [
        helper.make_node("Conv", ["x", "w"], ["patches"], strides=[16, 16]),
        helper.make_node("Flatten", ["patches"], ["y"]),
    ]
    model = model_of(nodes, {"x": floats(1, 3, 224, 224)}, constants={"w": floats(2, 3, 1, 1)})
    program = example("top_five")
    monkeypatch.setattr(BufferArray, "numpy", lambda _: pytest.fail("a tensor came to the host"))
    with open_session(model) as session, texelrt.functional.using(backend="vulkan", strict=True):
        for shape in (300, 400, 3), (333, 250, 3):
            picture = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
            chances, classes = program["classify"](session, picture)
            planes = (picture / 255 - program["MEAN"]) / program["DEVIATION"]
            planes = map(Image.fromarray, planes.transpose(2, 0, 1).astype(np.float32))
            x = np.stack([plane.resize((224, 224), Image.BICUBIC) for plane in planes])
            want = np.exp(expected(model, {"x": x[None]})[0][0])
            assert classes.tolist() == np.argsort(-want)[:5].tolist()
            assert_close(chances, want[classes] / want.sum())
    assert program["top_five"].stats.submits == 2
    assert program["prepare"].stats.host_nodes == 0


@pytest.fixture
def local_ray(monkeypatch):
    """A real Ray that keeps to loopback."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", str(Path(texelrt.__file__).parents[1]))
    import ray

    # Even with usage statistics off, this process asks clouds' metadata servers where it is.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    ray.init("local", num_cpus=4, num_gpus=0, include_dashboard=False, object_store_memory=2**28)
    yield ray
    ray.shutdown()


def test_two_ray_actors_equal_one_process(local_ray, tmp_path):
    import pyarrow
    import pyarrow.parquet
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {f"w{at}": at for at in range(20)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding()
    names = "input_ids", "attention_mask", "token_type_ids"
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
        helper.make_node("Tanh", ["rows"], ["y"]),
    ]
    feeds, shapes = dict.fromkeys(names, np.int64([[0]])), dict.fromkeys(names, ["b", "n"])
    model = model_of(nodes, feeds, constants={"table": floats(20, 8)}, shapes=shapes)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list(words), rng.integers(1, 9))) for _ in range(512)]
    table = pyarrow.table({"id": range(len(texts)), "text": texts})
    pyarrow.parquet.write_table(table, tmp_path / "texts.parquet")

    program = example("ray_embed")

    class Reference:
        def run(self, names, feeds):
            return expected(model, feeds)

    class Noting(program["Embedder"]):
        def __call__(self, batch):
            result = super().__call__(batch)
            assert self.session.stats.dispatches
            (tmp_path / f"{os.getpid()}.actor").touch()
            while len(list(tmp_path.glob("*.actor"))) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)  # or else the first actor to start could do it all
            return result

    deadline = time.monotonic() + 120
    program["embed"].__globals__["Embedder"] = Noting
    with open_session(model) as session:
        rows = local_ray.data.read_parquet(str(tmp_path / "texts.parquet")).repartition(8)
        rows = sorted(program["embed"](rows, session, tokenizer).take_all(), key=lambda r: r["id"])
        alone, want = (
            program["Embedder"](each, tokenizer)({"text": texts})["embedding"]
            for each in (session, Reference())
        )
    assert_close(np.stack([row["embedding"] for row in rows]), alone)
    assert_close(alone, want)
    assert len(list(tmp_path.glob("*.actor"))) == 2


@pytest.mark.models
def test_search(tmp_path, capsys):
    lines = ["Rain is due tomorrow.", "", "The kitten sleeps.", "Rates stay unchanged."]
    (tmp_path / "notes.txt").write_text("\n".join(lines))
    example("search")["main"](tmp_path / "notes.txt", "a cat takes a nap")
    found = capsys.readouterr().out.splitlines()
    assert len(found) == 3 and found[0].endswith("The kitten sleeps.")


@pytest.mark.models
def test_classify(tmp_path, capsys):
    from PIL import Image
    from transformers import AutoModelForImageClassification

    Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 50).save(tmp_path / "picture.png")
    program = example("classify")
    program["main"](tmp_path / "picture.png")
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    logits = model(program["read_picture"](tmp_path / "picture.png")).logits
    want = [model.config.id2label[at] for at in logits[0].topk(5).indices.tolist()]
    assert [line[8:] for line in capsys.readouterr().out.splitlines()[-5:]] == want


@pytest.mark.models
def test_generate(capsys):
    example("generate")["main"]("What is the capital of France?")
    assert "Paris" in capsys.readouterr().out
