import copy
import gc
import pickle
from types import SimpleNamespace

import pytest
import torch
from support.torch_tools import OPTIONS, assert_same
from torch import nn

import texelrt
from texelrt.pytorch import counts
from texelrt.pytorch.resident import Resident


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 128)
        self.query, self.key = nn.Linear(128, 128), nn.Linear(128, 128)

    def forward(self, ids, cache):
        x = self.embed(ids)
        keys = self.key(x)
        cache.keys = keys if cache.keys is None else torch.cat([cache.keys, keys], 1)
        return (self.query(x) @ cache.keys.mT).softmax(-1) @ cache.keys @ self.embed.weight.T


class Cache:
    keys = None


def test_a_cache_stays_on_the_device_and_weights_are_there_once():
    ours = Decoder().eval()
    theirs, caches = copy.deepcopy(ours), (Cache(), Cache())
    size = sum(weight.nbytes for weight in ours.parameters())
    assert texelrt.accelerate(ours, **OPTIONS) is ours
    for length in 5, 1, 1, 1:
        ids = torch.randint(50, (3, length))
        assert_same(ours(ids, caches[0]), theirs(ids, caches[1]))
        for cache in caches:
            cache.keys = cache.keys.index_select(0, torch.tensor([2, 0, 0], dtype=torch.int32))
    found = counts(ours)
    assert found.on_gpu == {"Decoder": 4} and found.exports == 2
    assert found.uploaded_bytes == 3 * 8 * 8 and size <= found.weight_bytes < 1.05 * size
    assert_same(caches[0].keys, caches[1].keys)
    assert_same(pickle.loads(pickle.dumps(ours))(ids, Cache()), theirs(ids, Cache()))
    owner = texelrt.pytorch.whole.owners[ours]
    del ours
    while gc.collect():
        pass
    assert not owner.counts().weight_bytes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_resident_tensor_is_a_tensor(mode):
    want = torch.arange(6.0).reshape(2, 3)
    with mode():
        x = Resident(texelrt.Tensor(want.numpy()), want.dtype)
    copied = copy.deepcopy(x)
    assert x.tolist() == want.tolist() and repr(x) == repr(want) and torch.equal(x * 2, want * 2)
    assert torch.equal(pickle.loads(pickle.dumps(x)), want) and x.on_device is not None
    with mode():
        row = x[0]
        assert x.mul_(2) is x and row.tolist() == [0, 2, 4]
        x.replace(texelrt.Tensor(want.numpy() + 1))
        assert row.tolist() == [1, 2, 3] and x.unsqueeze_(0).shape == (1, 2, 3)
    assert torch.equal(copied, want)
    with pytest.raises((IndexError, RuntimeError), match="index|INDICES"):
        copied.index_select(0, torch.tensor([2]))


def test_the_parts_of_a_pipeline_move_and_any_that_stay_are_named():
    class Hidden(nn.Linear):
        @torch.compiler.disable
        def forward(self, x):
            return super().forward(x)

    class Pipeline(SimpleNamespace):
        __hash__ = object.__hash__

    pipeline = Pipeline(first=nn.Linear(4, 64).eval(), second=Hidden(64, 64).eval(), name="")
    x = torch.randn(2, 4)
    want = pipeline.second(pipeline.first(x))
    texelrt.accelerate(pipeline, backend="vulkan")
    with pytest.warns(UserWarning, match="second runs in PyTorch.*no graph"):
        assert_same(pipeline.second(pipeline.first(x)), want)
    assert (counts(pipeline).on_gpu, counts(pipeline).in_pytorch) == ({"first": 1}, {"second": 1})


def test_training_stays_in_pytorch():
    model = texelrt.accelerate(nn.Sequential(nn.Linear(4, 4)), backend="vulkan")
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        model(torch.ones(4)).sum().backward()
    assert model[0].bias.grad.tolist() == [1] * 4 and not counts(model).on_gpu


def test_mistakes_are_named_at_once():
    with pytest.raises(texelrt.InputError, match="not str"):
        texelrt.accelerate("openai/whisper-tiny")
    with pytest.raises(texelrt.OptionError, match="f16"):
        texelrt.accelerate(nn.Linear(1, 1), precision="fp16")
    with pytest.raises(texelrt.InputError, match="was not called"):
        counts(nn.Linear(1, 1))


@pytest.mark.models
@pytest.mark.parametrize(
    "how", [{}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}], ids=str
)
def test_transformers_generates(how):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_attention_heads": 6}
    config = LlamaConfig(num_hidden_layers=2, vocab_size=512, num_key_value_heads=2, **sizes)
    theirs = LlamaForCausalLM(config).eval()
    ours = texelrt.accelerate(copy.deepcopy(theirs), **OPTIONS)
    how = how | {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    for length in 9, 14:
        prompt = torch.randint(3, 9, (1, length))
        got, want = (torch.stack(x.generate(prompt, **how).logits) for x in (ours, theirs))
        assert_same(got, want)
    if "prompt_lookup_num_tokens" not in how:
        assert counts(ours).exports == 2 and counts(ours).uploaded_bytes < 2000
