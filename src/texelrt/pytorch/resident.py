"""A torch tensor whose values stay on the device until PyTorch reads them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

from texelrt.pytorch.arrays import to_numpy, to_torch
from texelrt.tensors.tensor import Tensor

_aten = torch.ops.aten
_untraced: Callable[[Any], Any] = torch.compiler.disable


class Resident(torch.Tensor):  # type: ignore[misc]
    """It has no memory of PyTorch's, so nothing can read stale values: every op comes here."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    on_device: Tensor | None  # None once the copy on the host may have changed
    _host: Any = None
    _viewed = False  # whether something else refers to the host's memory
    # Dynamo fakes a wrapper by way of its inner tensors. This one carries the fake mode.
    _seed = torch.empty(0)

    def __new__(cls, values: Tensor, dtype: Any) -> Resident:
        self: Resident = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=dtype)
        self.on_device = values
        return self

    def replace(self, values: Tensor) -> None:
        if self._viewed:
            self._host.copy_(to_torch(values.numpy()))
        else:
            self.on_device, self._host = values, None

    @_untraced
    def on_host(self, writes: bool = False, views: bool = False) -> Any:
        if self._host is None:
            assert self.on_device is not None
            with torch.inference_mode(self.is_inference()):
                self._host = to_torch(self.on_device.numpy())
        if writes or views:
            self.on_device, self._viewed = None, self._viewed or views
        return self._host

    @classmethod
    @_untraced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := _on_device(op, args, kwargs)) is not None:
            return result
        given = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False))
        reshapes = torch.Tag.inplace_view in op.tags
        for formal in op._schema.arguments:
            if alias := formal.alias_info:
                for value in pytree.tree_leaves((given | kwargs).get(formal.name)):
                    if isinstance(value, cls):
                        value.on_host(writes=True, views=reshapes or not alias.is_write)
        plain, named = pytree.tree_map_only(cls, cls.on_host, (args, kwargs))
        result = op(*plain, **named)
        if reshapes and isinstance(args[0], cls):
            return return_and_correct_aliasing(op, args, kwargs, result)
        return result

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_seed"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: Any, dtype: Any, shape: Any, strides: Any) -> Any:
        """In a trace it is a plain tensor."""
        return inner["_seed"].new_empty_strided(shape, strides, dtype=dtype)

    # What PyTorch does without an op

    def numpy(self, *, force: bool = False) -> Any:
        return self.on_host(views=True).numpy(force=force)

    def data_ptr(self) -> Any:
        return self.on_host(views=True).data_ptr()

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.on_host(views=True).__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.on_host().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __repr__(self) -> str:
        return repr(self.on_host())


def _on_device(op: Any, args: Any, kwargs: Any) -> Resident | None:
    """What decoding does to a cache between steps: copies it, and reorders its beams."""
    source = args[0] if args else None
    if not isinstance(source, Resident) or source.on_device is None or kwargs:
        return None
    if op is _aten.clone.default:
        return Resident(source.on_device, source.dtype)
    if op is _aten.index_select.default:
        _, axis, index = args
        if (
            index.ndim == 1
            and index.dtype in (torch.int32, torch.int64)
            and -source.ndim <= axis < source.ndim
        ):
            rows = to_numpy(index.clone())
            if rows.size and rows.min() >= 0 and rows.max() < source.shape[axis]:
                return Resident(source.on_device.take(rows, axis=axis), source.dtype)
    return None
