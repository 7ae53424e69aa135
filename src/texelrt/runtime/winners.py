"""The schedules that tuning chose for a device, as the cache keeps them."""

from __future__ import annotations

import json

from texelrt.backends.base import Device
from texelrt.cache import DiskCache
from texelrt.kernels.compute import ComputeTarget
from texelrt.runtime.context import Context


def winners_key(device: Device, target: ComputeTarget) -> str:
    return f"tuning {device.backend} {device.name} {device.driver} {target.capabilities}"


def saved_winners(cache: DiskCache, key: str) -> dict[str, str]:
    return dict(json.loads(cache.get(key) or "{}"))


def load_winners(context: Context, device: Device) -> None:
    if context.engine and isinstance(target := context.engine.target, ComputeTarget):
        target.winners = saved_winners(context.options.cache, winners_key(device, target))
