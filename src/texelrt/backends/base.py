"""What a back end provides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias
from weakref import WeakSet

from texelrt.backends.listing import Listing
from texelrt.cache import DiskCache
from texelrt.flags import Flags
from texelrt.primitives.types import Array, DType

if TYPE_CHECKING:  # a driver starts before these are imported
    from texelrt.kernels.kernel import Target
    from texelrt.plan.flat import FlatPlan


@dataclass(frozen=True)
class Device:
    """A device that a back end can run on."""

    backend: str
    index: int
    name: str
    kind: str  # "discrete", "integrated", "virtual", "software", "host" or "other"
    driver: str
    features: tuple[str, ...] = ()
    memory: int = 0  # the most bytes that it can hold, or 0 if its driver does not say


@dataclass
class Stats:
    # Running totals
    shaders_compiled: int = 0
    plans_built: int = 0
    recordings: int = 0
    submits: int = 0
    allocations: int = 0
    bytes_moved: int = 0  # written by kernels, or copied to, from or on the device
    # Of the last run
    dispatches: int = 0
    host_nodes: int = 0
    # Held now
    device_bytes: int = 0


@dataclass(frozen=True)
class Options:
    flags: Flags
    half: bool
    stats: Stats = field(default_factory=Stats)

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.flags.print_shader)

    @cached_property
    def cache(self) -> DiskCache:
        return DiskCache(self.flags.cache_dir)

    def without(self, features: Iterable[str]) -> Options:
        """With more features disabled. It counts and lists in the same places."""
        other = replace(self, flags=replace(self.flags, disable=self.flags.disable.union(features)))
        vars(other).update(listing=self.listing, cache=self.cache)
        return other


class DeviceArray(Protocol):
    """A row-major array that stays on the device. Its memory goes back when it is dropped."""

    shape: tuple[int, ...]
    dtype: DType
    storage: Any  # its accessor

    def numpy(self) -> Array: ...


Data: TypeAlias = Array | DeviceArray


class Executable(Protocol):
    def run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        """Takes a value for each of the plan's inputs. `resident` outputs stay on the device."""

    def profile(self, symbols: Sequence[int], feeds: Sequence[Data]) -> list[float]:
        """Runs, and gives the device's time for each step, in seconds."""

    def close(self) -> None: ...


class Arrays(Protocol):
    """Makes the arrays that runs write in place."""

    def owns(self, data: Data) -> bool:
        """Whether `own` need not be called."""

    def own(self, data: Data) -> DeviceArray:
        """A copy."""

    def resized(self, wanted: Sequence[tuple[Any, int, int]]) -> Sequence[DeviceArray]:
        """Copies, each with another length along an axis. What that adds holds anything."""


class Engine(Protocol):
    """One session's hold on a device: its shaders, its weights and its working memory."""

    target: Target
    arrays: Arrays
    plans: WeakSet[FlatPlan]  # that were loaded. Whoever closes one may take it out.

    def compile(self, plan: FlatPlan) -> None:
        """The slow part of `load`. Another thread may run plans meanwhile, but load none."""

    def load(self, plan: FlatPlan) -> Executable: ...

    def trim(self) -> None:
        """Gives back the shaders and the constants that none of `plans` uses."""

    def close(self) -> None: ...


class Backend(Protocol):
    """A back end's module. Importing it loads no driver."""

    def devices(self) -> list[Device]:
        """Raises DeviceError, with the reason and the cure, if there are none."""

    def start(self, device: Device) -> None:
        """Opens a device, once for the process. Raises DeviceError if its driver refuses."""

    def open_engine(self, device: Device, options: Options) -> Engine: ...
