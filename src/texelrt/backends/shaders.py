"""A session's compiled shaders."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from texelrt.backends.base import Options
from texelrt.shader.ir import Shader

Compiled = TypeVar("Compiled")


class ShaderStore(Generic[Compiled]):
    def __init__(
        self, options: Options, compile: Callable[[Shader], Compiled], parallel: bool = True
    ) -> None:
        self.compiled: dict[str, Compiled] = {}
        self._options, self._compile, self._parallel = options, compile, parallel

    def prepare(self, shaders: Iterable[Shader]) -> None:
        """Compiles those that are new. Drivers release the interpreter, so threads help."""
        missing = {shader.key: shader for shader in shaders if shader.key not in self.compiled}
        if self._parallel and len(missing) > 1:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(self._add, missing.values()))
        else:
            for shader in missing.values():
                self._add(shader)
        self._options.stats.shaders_compiled += len(missing)

    def _add(self, shader: Shader) -> None:
        self.compiled[shader.key] = self._compile(shader)
