"""The back ends, and the choice of a device among them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TypeVar, cast

import numpy as np

from texelrt.backends import forks, locks
from texelrt.backends.base import Backend, Device
from texelrt.errors import DeviceError, OptionError
from texelrt.flags import suggest

Result = TypeVar("Result")

# In the order that "auto" tries them. Each is a package beside this file.
_GPU_BACKENDS = ("vulkan", "webgpu", "gl")
_KINDS = ("discrete", "integrated", "virtual", "other", "software", "host")
HOST = Device("host", 0, "NumPy", "host", f"NumPy {np.__version__}")


def backend_module(name: str) -> Backend:
    forks.before_using_a_driver()
    return cast(Backend, import_module(f"{__name__}.{name}"))


def _attempt(name: str, work: Callable[[Backend], Result]) -> Result | str:
    """Or why it failed. A damaged package, or a library of another version, may raise anything."""
    try:
        return locks.holding(locks.drivers, work, backend_module(name))
    except TimeoutError:
        raise  # the caller's own, from a signal handler
    except DeviceError as error:
        return str(error)
    except Exception as error:
        return f"it failed to load: {type(error).__name__}: {error}"


def _devices_of(name: str) -> list[Device] | str:
    return [HOST] if name == "host" else _attempt(name, lambda module: module.devices())


def survey() -> dict[str, list[Device] | str]:
    """Each back end's devices, or why it has none."""
    return {name: _devices_of(name) for name in (*_GPU_BACKENDS, "host")}


def devices() -> list[Device]:
    """Every device of every back end."""
    return [device for found in survey().values() if isinstance(found, list) for device in found]


@contextmanager
def starting(backend: str, wanted: int | str | None) -> Iterator[None]:
    """Starts Vulkan's driver beside the block: that takes as long as reading a model."""

    def start() -> None:
        with suppress(Exception):  # so will the real choice fail, which says why
            backend_module("vulkan").start(choose_device("vulkan", wanted))

    check_choice(backend, wanted)
    if backend in ("auto", "vulkan"):
        with suppress(RuntimeError):  # Python is ending
            threading.Thread(target=start, name="texelrt-start").start()
    yield


def check_choice(backend: str, wanted: int | str | None) -> None:
    names = (*_GPU_BACKENDS, "host")
    if backend != "auto" and backend not in names:
        raise OptionError(
            f"there is no back end {backend!r}; {suggest(str(backend), ('auto', *names))}"
        )
    if isinstance(wanted, bool) or not isinstance(wanted, int | str | None):
        raise OptionError(f"a device is an index or a part of a name, not {wanted!r}")


def choose_device(
    backend: str,
    wanted: int | str | None,
    objection: Callable[[Device], str | None] = lambda device: None,
) -> Device:
    """The best device that matches. "auto" passes over one that will not open or is refused."""
    check_choice(backend, wanted)
    broken: dict[Device, str] = {}
    while True:
        device = _best(backend, wanted, broken)
        if backend != "auto" or device is HOST:
            return device
        if not (why := _why_not(device) or objection(device)):
            return device
        warnings.warn(f"{device.name} is left out on {device.backend}: {why}", stacklevel=4)
        broken[device] = why


def _why_not(device: Device) -> str | None:
    return _attempt(device.backend, lambda module: module.start(device))


def _best(backend: str, wanted: int | str | None, broken: Mapping[Device, str]) -> Device:
    """A real GPU on any back end comes before a software one."""
    matches: list[Device] = []
    notes = []
    for name in (*_GPU_BACKENDS, "host") if backend == "auto" else [backend]:
        found = _devices_of(name)
        if isinstance(found, str):
            notes.append(f"{name}: {found}")
            continue
        notes += [f"{name} {d.index}: {broken[d]}" for d in found if d in broken]
        found = [device for device in found if device not in broken]
        notes += [f"{name} {device.index} is {device.name}" for device in found]
        matches += _matching(found, wanted)
        if any(device.kind not in ("software", "host") for device in matches):
            break  # which spares loading the other drivers
    if not matches:
        what = "no device" if wanted is None else f"no device matches {wanted!r}"
        raise DeviceError(f"{what}; {'; '.join(notes)}")
    return min(matches, key=lambda device: _KINDS.index(device.kind))


def _matching(found: list[Device], wanted: int | str | None) -> Iterator[Device]:
    for device in found:
        by_name = isinstance(wanted, str) and wanted.lower() in device.name.lower()
        if wanted is None or wanted == device.index or by_name:
            yield device
