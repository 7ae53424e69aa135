import pytest
import torch

import texelrt.pytorch


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setattr(texelrt.pytorch, "_compiling", {})
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
