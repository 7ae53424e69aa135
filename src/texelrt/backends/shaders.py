"""A session's compiled shaders: their counts, their printing, progress and failures."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Generic, TypeVar

from texelrt.backends.base import Options
from texelrt.backends.faults import LostDevice
from texelrt.errors import DeviceError
from texelrt.shader.ir import Shader

Compiled = TypeVar("Compiled")

_PATIENCE = 0.5  # seconds of compiling before a progress bar shows


class ShaderStore(Generic[Compiled]):
    """`compile` raises DeviceError with the driver's message if it refuses a shader.

    `source` gives the text that people read. `restore` gives a shader that an earlier process
    compiled, or None.
    """

    def __init__(
        self,
        options: Options,
        compile: Callable[[Shader], Compiled],
        parallel: bool = True,
        source: Callable[[Shader], str] = lambda shader: shader.text,
        restore: Callable[[Shader], Compiled | None] = lambda shader: None,
    ) -> None:
        self.compiled: dict[str, Compiled] = {}
        self._options, self._parallel = options, parallel
        self._compile, self._source, self._restore = compile, source, restore

    def prepare(self, shaders: Iterable[Shader]) -> None:
        """Compiles those that are new. Drivers release the interpreter, so threads help."""
        missing = {s.key: s for s in shaders if s.key not in self.compiled}
        for shader in missing.values():
            self._options.listing.add(shader, self._source)
        pool = ThreadPoolExecutor(os.cpu_count())
        each = pool.map if self._parallel and len(missing) > 1 else map
        try:
            for fresh in _with_progress(each(self._add, missing.values()), len(missing)):
                self._options.stats.shaders_compiled += fresh
        finally:
            pool.shutdown(cancel_futures=True)

    def _add(self, shader: Shader) -> bool:
        """Whether it had to be compiled."""
        try:
            restored = self._restore(shader)
            self.compiled[shader.key] = self._compile(shader) if restored is None else restored
        except LostDevice:
            raise
        except DeviceError as error:
            failure = DeviceError(f"the shader {shader.key} did not compile: {error}")
            lines = enumerate(self._source(shader).splitlines(), 1)
            failure.add_note("\n".join(f"{number:4} | {line}" for number, line in lines))
            raise failure from error
        return restored is None


def _with_progress(results: Iterator[bool], total: int) -> Iterator[bool]:
    """Passes the results on. If they are slow to come, a terminal gets a bar for the rest."""
    start = monotonic()
    for done, result in enumerate(results, 1):
        yield result
        if done < total and monotonic() - start > _PATIENCE and sys.stderr and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True)
            with Progress(console=console, transient=True, redirect_stdout=False) as bar:
                task = bar.add_task("Compiling shaders", total=total, completed=done)
                for result in results:
                    bar.advance(task)
                    yield result
