"""Checks the numbers that users give to a language model."""

from __future__ import annotations

import numbers
from typing import Any

from texelrt.errors import OptionError


def check_option(
    name: str, value: Any, low: float, high: float = 1e30, whole: bool = False
) -> None:
    kind = numbers.Integral if whole else numbers.Real
    if not isinstance(value, kind) or not low <= float(value) <= high:
        limits = f"from {low} to {high}" if high < 1e30 else f"of at least {low}"
        raise OptionError(
            f"{name} is {'an integer' if whole else 'a number'} {limits}, not {value!r}"
        )
