"""The shaders that a session has used, and the printing that `print_shader` asks for."""

from __future__ import annotations

import sys
from collections.abc import Callable

from texelrt.shader.ir import Shader


class Listing:
    def __init__(self, print_shader: str) -> None:
        self._words = print_shader.split(",") if print_shader else []
        self.unmatched = [word for word in self._words if word != "all"]
        self.sources: dict[str, Callable[[Shader], str]] = {}  # by key, how each is written

    def add(self, shader: Shader, source: Callable[[Shader], str]) -> None:
        if shader.key in self.sources:
            return
        self.sources[shader.key], key = source, shader.key.lower()
        self.unmatched = [word for word in self.unmatched if word not in key]
        if any(word == "all" or word in key for word in self._words):
            print(f"// ==== {shader.key} ====\n{source(shader).rstrip()}\n", flush=True)

    def hint(self) -> None:
        """Names, once, the words that have matched no key so far."""
        words, self.unmatched = ", ".join(map(repr, self.unmatched)), []
        keys = "".join(f"\n  {key}" for key in sorted(self.sources)) or " none"
        print(f"print_shader: no key holds {words}. The keys are:{keys}", file=sys.stderr)
