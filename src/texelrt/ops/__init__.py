"""ONNX's operators, each lowered once to primitives. Importing this fills the op table."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
