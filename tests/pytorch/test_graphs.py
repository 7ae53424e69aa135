"""What PyTorch's own eager mode does must hold: writes, views, seeds, errors and any op."""

import pytest
import torch
from support.torch_tools import OPTIONS, assert_same, compiled
from torch import nn

import texelrt
from texelrt.pytorch import counts

LENIENT = {"backend": "vulkan"}


def test_arguments_and_buffers_change_in_place():
    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, cache, at, x):
            cache.index_copy_(0, at, x)
            self.total += x[0]
            return cache, cache[1], cache.sum(0) + self.total

    ours, theirs = Keeps(), Keeps()
    run, mine, other = compiled(ours), torch.zeros(3, 4), torch.zeros(3, 4)
    for at in torch.tensor([[1], [2]]):
        x = torch.randn(1, 4)
        (same, row, got), (*_, want) = run(mine, at, x), theirs(other, at, x)
        for pair in (got, want), (mine, other), (ours.total, theirs.total):
            assert_same(*pair)
    assert same is mine and row.data_ptr() == mine[1].data_ptr()
    with pytest.raises(texelrt.UnsupportedError, match="shares memory"):
        run(mine, at, mine[:1])


def test_results_keep_their_aliases_and_strides():
    def function(x):
        y = x * 2
        return y, y[1], (x + 1).T

    y, row, transposed = compiled(function)(torch.ones(2, 3))
    row.zero_()
    assert y.tolist() == [[2] * 3, [0] * 3] and transposed.T.view(6).tolist() == [2] * 6


def test_an_integer_that_changes_is_no_constant():
    run, x = compiled(lambda x, n: x[:n] * n, dynamic=True), torch.arange(9.0)
    for n in 3, 5, 7:
        assert_same(run(x, n), x[:n] * n)
    assert counts().exports == 1


def test_a_seed_gives_pytorchs_numbers():
    def function(x):
        return torch.randn_like(x) * 2 + x

    run, x = compiled(function), torch.ones(5)
    got, want = ((torch.manual_seed(3), each(x))[1] for each in (run, function))
    assert_same(got, want)


def test_an_op_with_no_onnx_form_alone_runs_in_pytorch():
    def function(x):
        return torch.linalg.inv(x @ x.T + torch.eye(4)) * 2

    run, x = compiled(function, LENIENT), torch.randn(4, 6)
    with pytest.warns(UserWarning, match="runs in PyTorch.*linalg_inv") as told:
        for _ in range(2):
            assert_same(run(x), function(x))
    assert len([each for each in told if "PyTorch" in str(each.message)]) == 1
    assert (counts().on_gpu.total(), counts().in_pytorch.total()) == (4, 2)
    with pytest.raises(texelrt.UnsupportedError, match="strict forbids.*linalg_inv"):
        compiled(function)(x)


def test_a_graph_of_doubles_runs_in_pytorch():
    x = torch.randn(4, dtype=torch.float64)
    with pytest.warns(UserWarning, match="runs in PyTorch.*float64"):
        assert torch.equal(compiled(lambda x: x.exp(), LENIENT)(x), x.exp())


@pytest.mark.filterwarnings("error:.*runs in PyTorch")
def test_a_bad_call_raises_pytorchs_error_and_moves_nothing():
    table = nn.Embedding(4, 4)
    run = compiled(table, LENIENT)
    with pytest.raises(IndexError):
        run(torch.tensor([9]))
    assert_same(run(torch.tensor([2])), table.weight[2:3].detach())
    assert counts().on_gpu.total() == 1


def test_an_export_is_found_again_by_what_it_computes(tmp_path):
    options, x = OPTIONS | {"cache_dir": str(tmp_path)}, torch.randn(2, 4)
    for slope, exports in (0.1, 1), (0.1, 1), (0.2, 2):
        torch.compiler.reset()
        module = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(slope))
        assert_same(compiled(module, options)(x), module(x))
        assert counts().exports == exports
