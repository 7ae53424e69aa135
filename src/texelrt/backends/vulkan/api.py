"""Raw Vulkan calls through the `vulkan` package's cffi declarations, whose wrappers are slow."""

from __future__ import annotations

import functools
import re
import sys
from importlib import util
from importlib.machinery import PathFinder
from typing import Any

from texelrt.backends.faults import LOST, LostDevice
from texelrt.backends.vulkan.loaders import libraries
from texelrt.errors import DeviceError

_CURES = {
    "darwin": "run `brew install molten-vk`, or use the webgpu back end",
    "win32": "install the driver from your GPU's maker",
}
CURE = _CURES.get(
    sys.platform,
    "install your GPU's Vulkan driver (on Debian or Ubuntu, the package mesa-vulkan-drivers)",
)


def _declarations() -> Any:
    """Importing the package would also run its megabyte of wrappers: up to 0.3 s of each start."""
    package = util.find_spec("vulkan")
    spec = package and PathFinder.find_spec("_vulkancache", package.submodule_search_locations)
    if not (spec and spec.loader):
        raise DeviceError("the Python package vulkan is missing; pip install vulkan")
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


def _library() -> Any:
    refusals = []
    for name in libraries(sys.platform):
        try:
            return ffi.dlopen(name)
        except OSError as error:
            refusals.append(str(error))
    raise DeviceError(f"no Vulkan loader could be opened; {CURE} ({refusals[0]})")


ffi: Any = _declarations()
lib: Any = _library()
vk: Any = lib  # the same object holds the constants
NULL: Any = ffi.NULL
__all__ = ["CURE", "NULL", "Structs", "check", "create", "ffi", "lib", "listed", "vk"]

DEVICE_LOST = -4
_FAILURES = {
    -1: "the host is out of memory",
    -2: "the device is out of memory",
    -3: "the driver failed to start",
    DEVICE_LOST: LOST,
    -9: f"there is no Vulkan driver; {CURE}",
}
_WORD_BREAK = r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=[a-z])(?=[23](?![0-9]))"


def check(result: int, call: str = "a call") -> None:
    if result < 0:
        kind = LostDevice if result == DEVICE_LOST else DeviceError
        raise kind(f"{_FAILURES.get(result, f'Vulkan error {result}')} (from {call})")


@functools.cache
def _structure_type(name: str) -> int | None:
    words = re.sub(_WORD_BREAK, "_", name[2:]).upper()
    return getattr(vk, f"VK_STRUCTURE_TYPE_{words}", None)


class Structs:
    """Makes structs and arrays, and keeps them alive for as long as it lives."""

    def __init__(self) -> None:
        self._alive: list[Any] = []

    def __call__(self, name: str, **fields: Any) -> Any:
        if (kind := _structure_type(name)) is not None:
            fields["sType"] = kind
        assert kind is not None or ffi.typeof(name).fields[0][0] != "sType", name
        self._alive.append(ffi.new(f"{name}*", fields))
        return self._alive[-1]

    def array(self, type: str, items: Any) -> Any:
        self._alive.append(ffi.new(f"{type}[]", items))
        return self._alive[-1]

    def names(self, names: list[str]) -> Any:
        return self.array("char*", [self.array("char", name.encode()) for name in names])

    def chain(self, structs: list[Any]) -> Any:
        """Links structs through pNext, and gives the first."""
        for struct, following in zip(structs, [*structs[1:], NULL], strict=False):
            struct.pNext = following
        return structs[0] if structs else NULL


def create(kind: str, owner: Any, info: Any, function: str = "") -> Any:
    """Calls vkCreate<kind>, or a function of the same form."""
    function, handle = function or f"vkCreate{kind}", ffi.new(f"Vk{kind}*")
    check(getattr(lib, function)(owner, info, NULL, handle), function)
    return handle[0]


def listed(function: Any, type: str, *args: Any) -> Any:
    """The array from a call that is first asked for its length."""
    count = ffi.new("uint32_t*")
    check(function(*args, count, NULL) or 0, type)
    kind = _structure_type(type)
    items = ffi.new(f"{type}[]", count[0] if kind is None else [{"sType": kind}] * count[0])
    check(function(*args, count, items) or 0, type)
    return items
