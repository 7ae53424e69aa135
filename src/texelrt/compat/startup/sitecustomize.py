"""Python runs this at the start of each process of `texelrt exec`, which puts it on PYTHONPATH.

It loads nothing of texelrt until the program imports onnxruntime. The process may be of another
environment or an older Python, so it uses only the standard library.
"""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every process
if TYPE_CHECKING:
    from typing import Any

_ORDERS = "_TEXELRT_EXEC"  # JSON: the ledger's folder, and the arguments of `install`
_NAME = "onnxruntime"


class _Waiting:
    """An entry of `sys.meta_path`. Finding the package, or its version, is enough to start."""

    def __init__(self, orders: str) -> None:
        self._orders, self._started = orders, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != _NAME or self._started:
            return None
        spec = self._real_spec()
        if spec is None:
            self._start()
            return getattr(sys.modules.get(_NAME), "__spec__", None)
        load = spec.loader.exec_module

        def load_and_start(module: object) -> None:
            load(module)
            self._start()

        spec.loader.exec_module = load_and_start
        return spec

    def find_distributions(self, context: object = None) -> list[object]:
        if getattr(context, "name", None) != _NAME or self._started or self._real_spec():
            return []
        self._start()
        return list(importlib.import_module("importlib.metadata").distributions(name=_NAME))

    def _real_spec(self) -> Any:
        finders: list[Any] = sys.meta_path
        others = (x for x in finders if x is not self and hasattr(x, "find_spec"))
        specs = (finder.find_spec(_NAME, None) for finder in others)
        return next((spec for spec in specs if spec and spec.origin), None)

    def _start(self) -> None:
        import json

        if self._started:
            return
        self._started = True
        orders = json.loads(self._orders)
        try:
            compat = importlib.import_module("texelrt.compat")
            importlib.import_module("texelrt.ledger").folder = orders["ledger"]  # type: ignore[attr-defined]
        except (ImportError, SyntaxError) as error:
            problem = f"{sys.executable} cannot import texelrt ({error}); install it there"
            if orders["options"]["strict"]:
                raise RuntimeError(problem) from None
            print(f"warning: models stay on onnxruntime, since {problem}", file=sys.stderr)
        else:
            compat.install(**orders["options"])


def _run_the_users_own() -> None:
    """It takes this module's name, as if this one had never been."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = ours


if __name__ == "sitecustomize":
    if _ORDERS in os.environ:
        sys.meta_path.insert(0, _Waiting(os.environ[_ORDERS]))  # type: ignore[arg-type]
    _run_the_users_own()
