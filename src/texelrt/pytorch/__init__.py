"""PyTorch's modules on texelrt, through PyTorch's own ONNX exporter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from texelrt.errors import InputError, UnsupportedError
from texelrt.pytorch.counting import Counts

if TYPE_CHECKING:
    from texelrt.pytorch.exported import Exported
    from texelrt.pytorch.owner import Owner

__all__ = ["Counts", "accelerate", "backend", "counts", "from_torch"]

Model = TypeVar("Model")

_compiling: dict[object, Owner] = {}  # by their options


def from_torch(
    module: Any, example_inputs: Any, dynamic_shapes: Any = None, **options: Any
) -> Exported:
    """A callable that takes and returns torch tensors as `module` does, with its present weights.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments.
    `dynamic_shapes` is as for `torch.onnx.export`, and `options` as for `InferenceSession`.
    """
    _require_extra()
    from texelrt.pytorch.exported import Exported

    if isinstance(example_inputs, Mapping):
        return Exported(module, (), dict(example_inputs), dynamic_shapes, options)
    arguments = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    return Exported(module, tuple(arguments), {}, dynamic_shapes, options)


def accelerate(model: Model, **options: Any) -> Model:
    """Moves a module or a pipeline of modules to the GPU, in place, and returns it.

    `options` are as for `InferenceSession`. What texelrt cannot take runs in PyTorch, with a
    warning, unless `strict`.
    """
    _require_extra()
    from texelrt.pytorch.whole import move

    move(model, options)
    return model


def backend(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="texelrt", options=...)` calls."""
    _require_extra()
    from texelrt.pytorch.compiled import compile_graph
    from texelrt.pytorch.owner import Owner

    owner = Owner(False, **(options or {}))
    return compile_graph(_compiling.setdefault(owner.settings, owner), graph, example_inputs)


def counts(model: Any = None) -> Counts:
    """What ran where: of a model that `accelerate` moved, or else of `torch.compile`'s graphs."""
    if model is None:
        return sum((owner.counts() for owner in list(_compiling.values())), Counts())
    _require_extra()
    from texelrt.pytorch.whole import owners

    if not hasattr(model, "__weakref__") or model not in owners:
        raise InputError(f"accelerate was not called on this {type(model).__name__}")
    found: Counts = owners[model].counts()
    return found


def _require_extra() -> None:
    if not (find_spec("torch") and find_spec("onnxscript")):
        raise UnsupportedError(
            "PyTorch's modules need the extra 'torch': pip install torch onnxscript"
        )
