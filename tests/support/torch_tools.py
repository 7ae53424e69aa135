import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import torch

from support.gpu_tools import relative_error

OPTIONS = {"backend": "vulkan", "strict": True}


def compiled(module, options=OPTIONS, **keywords):
    """Through the entry point that the package declares, whether or not it is installed."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    value = project["project"]["entry-points"]["torch_dynamo_backends"]["texelrt"]
    backend = EntryPoint("texelrt", value, "torch_dynamo_backends").load()
    return torch.compile(module, backend=backend, options=options, **keywords)


def assert_same(got, want):
    assert got.dtype == want.dtype
    assert relative_error(got.numpy(), want.numpy()) < 1e-4
