"""The public tensor: an array that stays on a device between runs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from texelrt import limits
from texelrt.backends import HOST
from texelrt.backends.base import Data, Device
from texelrt.errors import InputError
from texelrt.flags import Flags
from texelrt.primitives.types import Array, DType


class Place:
    """A device and a way to store on it. Engines whose places have one key share arrays."""

    def __init__(self, device: Device, flags: Flags) -> None:
        self.device, self.flags = device, flags
        layout = flags.storage, flags.packed_dim, flags.pack, flags.max_texture_size
        self.key = device.backend, device.index, *layout


class Tensor:
    """An array that never changes, and whose memory goes back when it is dropped.

    One made from host data is a copy of it, and moves to the first device that uses it.
    """

    # One attribute holds the data with its place, so that a move is safe among threads.
    __slots__ = ("__weakref__", "_held")
    _held: tuple[Data, Place | None]

    def __init__(self, values: Any, dtype: Any = None) -> None:
        self._held = host_copy(values, dtype), None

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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a texelrt.Tensor cannot be seen as an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.numpy(),)

    def __repr__(self) -> str:
        device = self.device
        where = "host" if device is HOST else f"{device.backend} {device.index}"
        return f"texelrt.Tensor(shape={self.shape}, dtype={self.dtype}, on {where})"


def host_copy(values: Any, dtype: Any = None) -> Array:
    """Python's floats become float32, since a GPU has no float64."""
    try:
        array = np.array(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"these values do not make an array: {error}") from None
    limits.check_shape("a tensor", array.shape, InputError)
    if dtype is None and array.dtype == np.float64 and not hasattr(values, "dtype"):
        return array.astype(np.float32)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def wrap(data: Data, place: Place) -> Tensor:
    """Takes over an engine's result."""
    tensor = Tensor.__new__(Tensor)
    tensor._held = data, None if isinstance(data, np.ndarray) else place
    return tensor


def unwrap(tensor: Tensor, place: Place) -> Data:
    """What an engine at `place` can read. From another place, it is copied through the host."""
    data, found = tensor._held
    if found is place or isinstance(data, np.ndarray) or (found and found.key == place.key):
        return data
    return data.numpy()
