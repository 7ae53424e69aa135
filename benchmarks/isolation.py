"""Run each measurement in a process of its own, so that a crash or a hang loses only that one."""

import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# A picklable generator function. It yields once when it is set up, and then its result.
Task = Callable[[], Iterator[Any]]

LOG_LINES_SHOWN = 8


@dataclass(frozen=True)
class Failure:
    reason: str


def measure_each(
    tasks: Sequence[Task], jobs: int, timeout: float, exit_normally: bool = False
) -> Iterator[Any]:
    """Yield each task's result or Failure, in order.

    Up to `jobs` tasks are set up together. They then measure strictly one at a time, while the
    others sleep: none starts or exits meanwhile. Each of the two steps gets `timeout` seconds.
    Processes are killed afterwards, unless they must `exit_normally` to write their caches.
    """
    for start in range(0, len(tasks), jobs):
        with ExitStack() as stack:
            logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            workers = [
                _Worker(task, logs / f"{number}.log")
                for number, task in enumerate(tasks[start : start + jobs])
            ]
            stack.callback(_stop_all, workers)
            deadline = time.monotonic() + timeout
            states = [worker.receive(deadline - time.monotonic()) for worker in workers]
            for worker, state in zip(workers, states, strict=True):
                yield state if isinstance(state, Failure) else worker.resume(timeout)
            if exit_normally:
                for worker in workers:
                    worker.pipe.close()
                    worker.process.join(timeout)


class _Worker:
    def __init__(self, task: Task, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        log.touch()
        self.log = log
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(task, theirs, log))
        self.process.start()
        theirs.close()

    def resume(self, timeout: float) -> Any:
        try:
            self.pipe.send(None)
        except ConnectionError:
            return self._ended()
        return self.receive(timeout)

    def receive(self, timeout: float) -> Any:
        if not self.pipe.poll(max(timeout, 0)):
            return self._fail("timed out")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            return self._ended()

    def _ended(self) -> Failure:
        self.process.join(1)
        return self._fail(f"ended with status {self.process.exitcode}")

    def _fail(self, what: str) -> Failure:
        _stop_all([self])
        lines = self.log.read_text(errors="replace").splitlines()
        return Failure("\n".join([what, *lines[-LOG_LINES_SHOWN:]]))


def _stop_all(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join(10)


def _serve(task: Task, pipe: Connection, log: Path) -> None:
    # Drivers and peers write to the descriptors directly.
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        for message in task():
            pipe.send(message)
            if not _resumed(pipe):
                return
    except Exception:
        traceback.print_exc()
        # A normal exit can hang in a driver's teardown.
        os._exit(1)


def _resumed(pipe: Connection) -> bool:
    try:
        pipe.recv()
    except EOFError:
        return False
    return True
