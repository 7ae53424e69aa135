"""The public counts of what ran where."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Counts:
    # Runs of graphs so far, by the module that they belong to
    on_gpu: Counter[str] = field(default_factory=Counter)
    in_pytorch: Counter[str] = field(default_factory=Counter)
    exports: int = 0  # those that the disk cache did not spare
    uploaded_bytes: int = 0  # of graphs' arguments so far
    weight_bytes: int = 0  # on the device now

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(value + getattr(other, name) for name, value in vars(self).items()))
