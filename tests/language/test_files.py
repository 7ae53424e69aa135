"""Files that are damaged, or are not what runs, are refused before the device does anything."""

import dataclasses
import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from support import language_files as files
from support.language_files import load, save_folder, save_gguf

import texelrt
from texelrt import DeviceError, ModelError, UnsupportedError


@pytest.fixture(scope="module")
def network():
    return files.network(num_hidden_layers=1)


def test_a_file_that_is_cut_anywhere(network, tmp_path):
    paths = save_gguf(network, tmp_path / "a.gguf"), save_folder(network, tmp_path / "b")
    for source, path in zip(paths, (paths[0], paths[1] / "model.safetensors"), strict=True):
        whole = path.read_bytes()
        for size in (*range(5, 1500, 37), len(whole) - 40):
            path.write_bytes(whole[:size])
            with pytest.raises(ModelError, match=f"{size:,} bytes"):
                load(source)


def test_a_damaged_header_never_raises_anything_else(network, tmp_path):
    path = save_gguf(network, tmp_path / "a.gguf")
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for at in rng.integers(0, 1100, 200):
        path.write_bytes(whole[:at] + rng.bytes(1) + whole[at + 1 :])
        try:
            load(path).close()
        except texelrt.TexelError:
            refused += 1
    assert refused > 150


def _with_ternary_weight(writer):
    writer.add_tensor("x", np.zeros((1, 54), np.uint8), raw_dtype=GGMLQuantizationType.TQ1_0)


@pytest.mark.parametrize(
    "change, error, cause",
    [
        (lambda w: w.add_string("general.architecture", "mamba"), UnsupportedError, "'mamba'"),
        (lambda w: w.add_tokenizer_model("rwkv"), UnsupportedError, "tokenizer 'rwkv'"),
        (lambda w: w.add_tokenizer_pre("new"), UnsupportedError, "cut words, 'new'"),
        (lambda w: w.add_expert_count(8), UnsupportedError, "experts"),
        (lambda w: w.add_tensor("x.weight", np.ones(4, "f4")), UnsupportedError, "'x.weight'"),
        (_with_ternary_weight, UnsupportedError, "type TQ1_0"),
        (lambda w: w.add_block_count(2), ModelError, "lacks the weight 'blk.1"),
        (lambda w: w.add_feed_forward_length(95), ModelError, r"\[96, 64\], .* \[95, 64\]"),
        (lambda w: w.add_head_count(0), ModelError, "positive"),
    ],
)
def test_what_does_not_run_is_named(network, tmp_path, change, error, cause):
    with pytest.raises(error, match=cause):
        load(save_gguf(network, tmp_path / "a.gguf", files.tokenizer(), change=change))


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "scaling 'dynamic'"),
        ({"quantization_config": {}}, "GGUF"),
    ],
)
def test_settings_that_would_give_gibberish(network, tmp_path, settings, cause):
    path = save_folder(network, tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(UnsupportedError, match=cause):
        load(tmp_path)


def test_missing_things(network, tmp_path):
    with pytest.raises(ModelError, match="write hf://owner/repo"):
        load("owner/repo")
    save_gguf(network, tmp_path / "a.gguf", split_max_tensors=8)
    with pytest.raises(ModelError, match="name one of the folder's GGUF files"):
        load(tmp_path)
    first = tmp_path / "a-00001-of-00002.gguf"
    with load(first) as model, pytest.raises(ModelError, match="takes only ids"):
        model.generate("text")
    (tmp_path / "a-00002-of-00002.gguf").unlink()
    with pytest.raises(ModelError, match="a-00002-of-00002"):
        load(tmp_path / "a-00001-of-00002.gguf")


def test_a_model_too_large_for_the_device(network, tmp_path, monkeypatch):
    device = texelrt.backends.choose_device("vulkan", None)
    assert device.memory > 2**28
    small = dataclasses.replace(device, memory=2**27)
    monkeypatch.setattr("texelrt.language.decoder.chosen_device", lambda *_: small)
    with pytest.raises(DeviceError, match="needs 256 MiB .* has 128"):
        load(save_gguf(network, tmp_path / "a.gguf"), context=2**20)
