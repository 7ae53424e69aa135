"""Runs ONNX and PyTorch models on any GPU by generating shaders."""

from importlib import import_module
from typing import TYPE_CHECKING

from texelrt import flags
from texelrt.errors import (
    DeviceError,
    InputError,
    ModelError,
    OptionError,
    TexelError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from texelrt import compat, functional
    from texelrt import numpy as numpy  # not in __all__, where it would hide NumPy
    from texelrt import pytorch as pytorch
    from texelrt.backends import devices
    from texelrt.language.model import LanguageModel
    from texelrt.pytorch import accelerate, from_torch
    from texelrt.session import InferenceSession
    from texelrt.tensors.jit import jit
    from texelrt.tensors.state import State
    from texelrt.tensors.tensor import Tensor
    from texelrt.web.export import export_web

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "InferenceSession",
    "InputError",
    "LanguageModel",
    "ModelError",
    "OptionError",
    "State",
    "Tensor",
    "TexelError",
    "UnsupportedError",
    "__version__",
    "accelerate",
    "compat",
    "devices",
    "export_web",
    "flags",
    "from_torch",
    "functional",
    "jit",
]

# Imported on first use, so that `import texelrt` loads no driver and no onnx.
_LAZY = {
    "InferenceSession": "texelrt.session",
    "State": "texelrt.tensors.state",
    "LanguageModel": "texelrt.language.model",
    "Tensor": "texelrt.tensors.tensor",
    "accelerate": "texelrt.pytorch",
    "devices": "texelrt.backends",
    "export_web": "texelrt.web.export",
    "from_torch": "texelrt.pytorch",
    "jit": "texelrt.tensors.jit",
}


def __getattr__(name: str) -> object:
    if name in ("compat", "functional", "numpy", "pytorch"):
        return import_module(f"texelrt.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'texelrt' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
