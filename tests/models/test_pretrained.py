"""MiniLM from the hub, and a ResNet exported from PyTorch. The plain ones are quick tests too."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from support import language_tools as tools
from support.gpu_tools import open_session, relative_error

from benchmarks.workloads import images, pad

MINILM = "Xenova/all-MiniLM-L6-v2"


def sentences():
    """Two sizes of input, the first with padding."""
    encode = tools.tokenizer(MINILM).encode
    for texts in (["A cat sat on the mat.", "Shaders run anywhere."], ["It rains."]):
        encoded = [encode(text) for text in texts]
        ids = [one.ids[: sum(one.attention_mask)] for one in encoded]
        yield pad(ids, max(map(len, ids)))


def errors(path, runs, **options):
    oracle = tools.oracle(path)
    with open_session(path, **options) as session:
        found = [relative_error(session.run(None, x)[0], oracle.run(None, x)[0]) for x in runs]
        return found, session.stats


@pytest.mark.parametrize(
    ("precision", "limit"),
    [("f32", 1e-4), pytest.param("f16", 1e-2, marks=pytest.mark.matrix_units)],
)
def test_minilm(precision, limit):
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    found, stats = errors(path, sentences(), precision=precision)
    assert max(found) < limit
    assert stats.dispatches <= 60


@pytest.mark.parametrize(
    ("precision", "limit"), [("f32", 1e-4), pytest.param("f16", 1e-2, marks=pytest.mark.models)]
)
def test_resnet50(precision, limit):
    feeds = {"image": images(np.random.default_rng(0), 1)}
    found, stats = errors(tools.resnet50(), [feeds], precision=precision)
    assert max(found) < limit
    assert stats.dispatches <= 75


@pytest.mark.models
def test_quantized_minilm():
    """A last bit can change a code, hence the limit. Quantizing itself moves the result by 0.16."""
    found, _ = errors(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), sentences())
    assert max(found) < 1e-2
