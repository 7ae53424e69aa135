"""A session's compiled shaders: their counts, their printing, progress and failures."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from time import monotonic
from typing import Any, Generic, TypeVar

from texelrt import pauses
from texelrt.backends import workers
from texelrt.backends.base import Options
from texelrt.backends.faults import LostDevice, RefusedShader
from texelrt.errors import DeviceError
from texelrt.plan.flat import FlatPlan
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

    def prepare(
        self, shaders: Iterable[Shader], meanwhile: Callable[[], object] | None = None
    ) -> None:
        """Compiles those that are new. Drivers release the interpreter, so threads help."""
        missing = {s.key: s for s in shaders if s.key not in self.compiled}
        for shader in missing.values():
            self._options.listing.add(shader, self._source)
        awaited = not pauses.in_background()
        threads = (os.cpu_count() or 1) + bool(meanwhile) if self._parallel and awaited else 1
        fresh: list[bool] = []
        with _Progress(fresh, len(missing)) as progress:
            workers.share(
                lambda shader: fresh.append(self._add(shader)),
                missing.values(),
                threads,
                meanwhile,
                progress.show if awaited else pauses.pause,
            )
        self._options.stats.shaders_compiled += sum(fresh)

    def drop_unused(self, plans: Iterable[FlatPlan]) -> Iterator[Compiled]:
        """Yields each one that it drops."""
        used = {step.shader.key for plan in plans for step in plan.steps}
        return map(self.compiled.pop, set(self.compiled) - used)

    def _add(self, shader: Shader) -> bool:
        """Whether it had to be compiled."""
        try:
            restored = self._restore(shader)
            self.compiled[shader.key] = self._compile(shader) if restored is None else restored
        except LostDevice:
            raise
        except DeviceError as error:
            failure = RefusedShader(f"the shader {shader.key} did not compile: {error}")
            lines = enumerate(self._source(shader).splitlines(), 1)
            failure.add_note("\n".join(f"{number:4} | {line}" for number, line in lines))
            raise failure from error
        return restored is None


class _Progress(ExitStack):
    """If results are slow to come, a terminal gets a bar for the rest."""

    def __init__(self, results: list[bool], total: int) -> None:
        super().__init__()
        self._results, self._total, self._start = results, total, monotonic()
        self._bar: Any = None

    def show(self) -> None:
        done, slow = len(self._results), monotonic() - self._start > _PATIENCE
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)
        elif slow and sys.stderr and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(
                console=Console(stderr=True), transient=True, redirect_stdout=False
            )
            self._bar.add_task("Compiling shaders", total=self._total, completed=done)
            self.enter_context(self._bar)
