import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.torch_tools import OPTIONS, assert_same, compiled
from torch import nn

import texelrt
from texelrt.pytorch import counts
from texelrt.runtime import self_check


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x, scale=2.0):
        y = self.linear(x).relu() * scale + self.shift
        return {"y": y.reshape(x.shape[0] * 2, 2), "rest": (None, y.sum())}


def test_from_torch_keeps_the_modules_manner():
    module, x = Scaled().eval(), torch.randn(2, 4)
    run = texelrt.from_torch(module, {"x": x, "scale": 3.0}, ({0: "batch"}, None), **OPTIONS)
    for batch in (2, 1, 5):
        x = torch.randn(batch, 4)
        got, want = run(scale=3.0, x=x), module(x, 3.0)
        assert_same(got["y"], want["y"])
        assert_same(got["rest"][1], want["rest"][1])
        assert got["rest"][0] is None
    with pytest.raises(texelrt.InputError, match="'scale' was exported as 3.0"):
        run(x=x, scale=4.0)
    with pytest.raises(texelrt.InputError, match="as in the example"):
        run(x)
    with pytest.raises(texelrt.InputError, match="axis 1 of 'x' is 3, but was exported for 4"):
        run(x=x[:, :3], scale=3.0)


def test_from_torch_exports_once_and_takes_the_weights_of_the_day(tmp_path, monkeypatch):
    x, options = torch.randn(2, 4), OPTIONS | {"cache_dir": str(tmp_path)}
    for module in Scaled().eval(), Scaled().eval():
        run, want = texelrt.from_torch(module, x, **options), module(x)["y"]
        module.shift.zero_()
        assert_same(run(x)["y"], want)
        monkeypatch.setattr(torch.onnx, "export", None)


def test_a_branch_on_a_size_is_never_taken_wrongly():
    class Branch(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] > 4 else x - 1

    shapes = ({0: torch.export.Dim.AUTO},)
    run = texelrt.from_torch(Branch().eval(), torch.zeros(6), shapes, **OPTIONS)
    assert run(torch.zeros(5)).tolist() == [1] * 5
    with pytest.raises(texelrt.InputError, match="exported for 5 to"):
        run(torch.zeros(3))


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_what_cannot_be_exported_is_refused():
    class Decides(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x

    with pytest.raises(texelrt.UnsupportedError, match=r"in place.*eval\(\)"):
        texelrt.from_torch(nn.BatchNorm1d(4), torch.randn(3, 4))
    with pytest.raises(texelrt.UnsupportedError, match="could not export"):
        texelrt.from_torch(Decides().eval(), torch.randn(3))


def test_pytorch_can_be_imported_after_gl_has_started():
    """Mesa and Triton each have an LLVM, and mixing the two crashes."""
    code = "import texelrt.backends.gl as gl; gl.devices(); import torch._dynamo"
    env = {**os.environ, "PYTHONPATH": str(Path(texelrt.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", code], env=env).returncode == 0


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(texelrt.UnsupportedError, match="pip install torch onnxscript"):
        texelrt.from_torch(nn.ReLU(), torch.zeros(1))


@pytest.mark.parametrize("dynamic", [None, True])
def test_compile_serves_every_batch_size(dynamic):
    module = Scaled().eval()
    run = compiled(module, dynamic=dynamic)
    for batch in (2, 3, 7, 5):
        x = torch.randn(batch, 4)
        assert_same(run(x)["y"], module(x)["y"])
    assert counts().exports == (1 if dynamic else 2)  # PyTorch first takes the size as fixed
    assert counts().on_gpu == {"Scaled": 4} and counts().uploaded_bytes == 17 * 4 * 4
    if dynamic:
        assert_same(run(x, 0.5)["y"], module(x, 0.5)["y"])


def test_compile_follows_the_weights():
    first, second, x = Scaled().eval(), Scaled().eval(), torch.randn(2, 4)
    runs = {module: compiled(module) for module in (first, second)}
    for module in (first, second, first):
        assert_same(runs[module](x)["y"], module(x)["y"])
    first.load_state_dict(second.state_dict())
    assert_same(runs[first](x)["y"], second(x)["y"])
    for _ in range(4):  # until the buffer is fed
        first.shift.add_(1)
        assert_same(runs[first](x)["y"], first(x)["y"])
    first.linear.weight = nn.Parameter(torch.randn(4, 4))
    assert_same(runs[first](x)["y"], first(x)["y"])
    assert counts().exports == 1


def tokens(batch, length=12):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 :] = 0
    return {"input_ids": torch.randint(5, 90, (batch, length)), "attention_mask": mask}


def check_both_routes(module, inputs, output):
    """Each serves new batch sizes with the model that it has."""
    example = inputs(2)
    shapes = {name: {0: "batch"} for name in example}
    for run in texelrt.from_torch(module, example, shapes, **OPTIONS), compiled(module):
        for batch in (2, 3, 4):
            given = inputs(batch)
            assert_same(run(**given)[output], module(**given)[output])
    assert counts().exports == 2


def test_a_transformers_attention_is_fused(capsys):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    module = BertModel(BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)).eval()
    shapes = {name: {0: "batch", 1: "length"} for name in tokens(2)}
    run = texelrt.from_torch(module, tokens(2), shapes, print_shader="attention", **OPTIONS)
    given = tokens(3, 8)
    assert_same(run(**given).last_hidden_state, module(**given).last_hidden_state)
    assert "// ==== attention" in capsys.readouterr().out
    assert run.session.stats.dispatches <= 12


@pytest.mark.models
def test_a_pretrained_resnet():
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    check_both_routes(
        module, lambda batch: {"pixel_values": torch.randn(batch, 3, 64, 64)}, "logits"
    )


@pytest.mark.models
def test_a_pretrained_bert():
    from transformers import AutoModel

    module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    check_both_routes(module, tokens, "last_hidden_state")


def test_auto_passes_over_a_refused_device(monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(self_check, "_problem", lambda d, off: d.backend != "gl" and "it is wrong")
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="is left out"):
        assert_same(compiled(module, {"strict": True, "self_check": True})(x), module(x))
