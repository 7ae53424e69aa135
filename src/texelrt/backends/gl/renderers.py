"""GL does not say whether a GPU is discrete, so its name must."""

from __future__ import annotations

import re

# The first that matches decides.
_KINDS = (
    ("software", r"llvmpipe|softpipe|swiftshader|software|basic render"),
    ("integrated", r"tegra|mali|adreno|^fd\d|v3d|powervr|apple"),
    ("discrete", r"nvidia|geforce|quadro|^nv\w+$|arc\S* (pro )?[ab]\d|\((dg[12]|bmg)\b"),
    # AMD's integrated GPUs are "Graphics", "Vega 8" or "780M". Its cards have a series.
    ("integrated", r"intel|radeon.* graphics|vega \d\d?\b(?<!56|64)|radeon\S* \d{3}m"),
    ("discrete", r"radeon|firepro|instinct"),
)


def kind_of(renderer: str) -> str:
    return next((kind for kind, names in _KINDS if re.search(names, renderer.lower())), "other")
