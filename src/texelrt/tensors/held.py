"""What a tensor holds, and where. The ops are built on this, and `Tensor` on the ops."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from texelrt import limits
from texelrt.backends import HOST
from texelrt.backends.base import Data, Device
from texelrt.errors import InputError
from texelrt.flags import Flags
from texelrt.primitives.types import Array, DType

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor


@dataclass(frozen=True)
class Placement:
    """A device, and how to compute on it."""

    device: Device
    flags: Flags
    half: bool = False
    strict: bool = False

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal where one engine can read another's arrays."""
        flags = self.flags
        layout = flags.storage, flags.packed_dim, flags.pack, flags.max_texture_size
        return self.device.backend, self.device.index, *layout


class Held:
    """An array on the host or on a device, or under `jit` a stand-in for one."""

    # One attribute holds the data with its place, so that a move is safe among threads.
    __slots__ = ("__weakref__", "_held")
    _held: tuple[Data, Placement | None]
    _public: ClassVar[type[Tensor]]  # the class that results come in, which sets this itself

    @property
    def shape(self) -> tuple[int, ...]:
        return self._held[0].shape

    @property
    def dtype(self) -> DType:
        return self._held[0].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> Device:
        """Where it is now."""
        place = self._held[1]
        return place.device if place else HOST

    def numpy(self) -> Array:
        """A copy on the host, which belongs to the caller."""
        data = self._held[0]
        return data.copy() if isinstance(data, np.ndarray) else data.numpy()


def wrap(data: Any, place: Placement | None = None) -> Tensor:
    """Takes over an engine's result, or an array that nothing else will change."""
    tensor = object.__new__(Held._public)
    tensor._held = data, None if isinstance(data, np.ndarray) else place
    return tensor


def host_copy(values: Any, dtype: Any = None) -> Array:
    try:
        array = np.array(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"these values do not make an array: {error}") from None
    limits.check_shape("a tensor", array.shape, InputError)
    if dtype is None and array.dtype == np.float64 and not isinstance(values, Held):
        return array.astype(np.float32)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def host_array(value: Any) -> Array:
    """Like `host_copy`, but an array that needs no change is not copied: it may be a huge map."""
    if isinstance(value, np.ndarray) and value.dtype.isnative and value.dtype != np.float64:
        limits.check_shape("a tensor", value.shape, InputError)
        return np.asarray(value)
    return host_copy(value)
