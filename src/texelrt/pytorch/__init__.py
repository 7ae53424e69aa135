"""PyTorch's modules on texelrt, through PyTorch's own ONNX exporter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from texelrt.errors import UnsupportedError

if TYPE_CHECKING:
    from texelrt.pytorch.exported import Exported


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


def backend(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="texelrt", options=...)` calls."""
    _require_extra()
    from texelrt.pytorch.compiled import Compiled

    return Compiled(graph, example_inputs, options or {}).run


def _require_extra() -> None:
    if not (find_spec("torch") and find_spec("onnxscript")):
        raise UnsupportedError(
            "PyTorch's modules need the extra 'torch': pip install torch onnxscript"
        )
