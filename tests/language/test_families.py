"""Each family against transformers, on a tiny model with random weights."""

import gguf
import numpy as np
import pytest
import torch
from support.gpu_tools import CONFIGS, relative_error
from support.language_files import (
    greedy,
    load,
    logits_of,
    network,
    save_folder,
    save_gguf,
    some_ids,
)

slow = pytest.mark.models
TRAINED = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 8.0]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 5}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
CASES = {
    "llama3": ("llama", {"rope_parameters": {**LLAMA3, **TRAINED, "rope_theta": 5e5}}),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 8}),
    "qwen2": ("qwen2", {}),
    "yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 64.0, **TRAINED}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma3": ("gemma3_text", {**GEMMA, "num_hidden_layers": 6}),
    "capped": (
        "gemma3_text",
        {**GEMMA, **MIXED, "query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0},
    ),
    "phi3": ("phi3", {"sliding_window": 7}),
    "longrope": (
        "phi3",
        {
            **TRAINED,
            "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75, **FACTORS},
        },
    ),
}
IDS = some_ids(24)


def cases(quick, others):
    return [*quick.split(), *(pytest.param(name, marks=slow) for name in others.split())]


@pytest.mark.parametrize("case", cases("llama3 capped longrope", "llama mistral qwen2 qwen3 yarn"))
def test_safetensors(case, tmp_path):
    reference = network(CASES[case][0], **CASES[case][1])
    with load(save_folder(reference, tmp_path)) as model:
        assert relative_error(model.logits(IDS), logits_of(reference, IDS)) < 1e-4


@pytest.mark.parametrize("case", cases("qwen2 qwen3", "llama gemma3 phi3"))
def test_gguf(case, tmp_path):
    reference = network(CASES[case][0], **CASES[case][1])
    with load(save_gguf(reference, tmp_path / "model.gguf")) as model:
        assert relative_error(model.logits(IDS), logits_of(reference, IDS)) < 1e-4


@slow
@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "gl"])
@pytest.mark.parametrize("case", ["mistral", "qwen3", "capped", "longrope"])
def test_decoding(case, backend, tmp_path):
    reference = network(CASES[case][0], **CASES[case][1])
    with load(save_folder(reference, tmp_path), backend=backend) as model:
        assert list(model.generate(IDS, temperature=0, max_tokens=8)) == greedy(reference, IDS, 8)


@pytest.mark.parametrize(
    "kind, way",
    [
        ("Q4_0", "gl"),
        *(pytest.param(kind, "vulkan", marks=slow) for kind in ("F16", "BF16", "Q5_1")),
        *(pytest.param("Q8_0", way, marks=slow) for way in CONFIGS),
    ],
)
def test_narrow_weights_in_a_split_file(kind, way, tmp_path):
    reference, stored = network(), gguf.GGMLQuantizationType[kind]
    save_gguf(reference, tmp_path / "model.gguf", kind=kind, split_max_tensors=8)
    for matrix in (x for x in reference.parameters() if x.ndim == 2):
        rounded = gguf.quants.dequantize(gguf.quants.quantize(matrix.numpy(), stored), stored)
        matrix.copy_(torch.from_numpy(rounded))
    with load(tmp_path / "model-00002-of-00003.gguf", **CONFIGS[way]) as model:
        assert relative_error(model.logits(IDS), logits_of(reference, IDS)) < 1e-2


@slow
def test_bfloat16_in_shards_stays_narrow_and_a_long_prompt_goes_in_parts(tmp_path):
    reference, ids = network(vocab_size=2**15).bfloat16(), some_ids(600)
    reference.save_pretrained(tmp_path, max_shard_size="5MB")
    reference = type(reference).from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    with load(tmp_path, precision="f32") as model:
        assert list(model.generate(ids, temperature=0, max_tokens=2)) == greedy(reference, ids, 2)
        assert model.stats.device_bytes < 1.5 * model.size
        np.testing.assert_allclose(model.logits(ids), logits_of(reference, ids), atol=2e-3)


@slow
def test_activations_too_large_for_halves(tmp_path):
    """Gemma's are."""
    reference = network()
    reference.model.layers[0].mlp.up_proj.weight.mul_(2e4)
    folder, warned = save_folder(reference, tmp_path), pytest.warns(match="too large for f16")
    with load(folder, precision="f16") as model, warned:
        assert relative_error(model.logits(IDS), logits_of(reference, IDS)) < 1e-2
        assert list(model.generate(IDS, temperature=0, max_tokens=3)) == greedy(reference, IDS, 3)


@slow
def test_a_window_over_prompts_long_enough_to_skip_keys(tmp_path):
    """The second part of the prompt comes after 512 tokens in the cache."""
    settings = {**GEMMA, **MIXED, "sliding_window": 70, "max_position_embeddings": 1024}
    reference, ids = network("gemma3_text", **settings), some_ids(700)
    with load(save_folder(reference, tmp_path)) as model:
        assert relative_error(model.logits(ids), logits_of(reference, ids)) < 1e-4
        assert list(model.generate(ids, max_tokens=4, temperature=0)) == greedy(reference, ids, 4)
