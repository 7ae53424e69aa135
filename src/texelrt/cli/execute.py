"""`texelrt exec`"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import texelrt
from texelrt import ledger
from texelrt.cli import options
from texelrt.cli.display import note, table
from texelrt.errors import OptionError

_STARTUP = Path(texelrt.__file__).parent / "compat" / "startup"
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_FROM_KEYS = ("SIGINT", "SIGQUIT")  # a terminal sends these to the command too
_MOST_ROWS = 20

Command = Annotated[list[str], typer.Argument(help="The program, and its arguments.")]
Strict = Annotated[
    bool, typer.Option("--strict", help="Refuse to compute on the host, or on onnxruntime.")
]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Take only the models whose paths match."),
]
Skip = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Leave the models whose paths match to onnxruntime."),
]


def execute(
    command: Command,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = "f32",
    strict: Strict = False,
    flag: options.Flag = None,
    only: Only = None,
    skip: Skip = None,
) -> None:
    """Run a program that was written for onnxruntime, with its models on the GPU."""
    from texelrt.backends import check_choice
    from texelrt.runtime.session import is_half

    chosen, flags = options.device_choice(device), options.pairs("--flag", flag)
    texelrt.flags.resolve(**flags)
    check_choice(backend, chosen)
    is_half(precision)
    patterns = {"only": only or [], "skip": skip or []}
    if not all(pattern for given in patterns.values() for pattern in given):
        raise OptionError("--only and --skip take a pattern that is not empty")
    given = {"backend": backend, "device": chosen, "precision": precision, "strict": strict}
    with tempfile.TemporaryDirectory(prefix="texelrt-", ignore_cleanup_errors=True) as folder:
        status = _run(command, _environment(folder, {**given, **patterns, **flags}))
        with suppress(OSError):  # the terminal or the pipe may be gone
            _show(ledger.rows(folder))
    _end_as(status)


def _environment(folder: str, given: dict[str, Any]) -> dict[str, str]:
    paths = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    orders = json.dumps({"ledger": folder, "options": given})
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "_TEXELRT_EXEC": orders}


def _run(command: list[str], environment: dict[str, str]) -> int:
    """The command's status, or minus the signal that ended it."""
    # Windows finds a .cmd or a .bat only in this way.
    program = shutil.which(command[0]) or command[0]
    try:
        child = subprocess.Popen(command, executable=program, env=environment, close_fds=False)
    except OSError as error:
        note(f"error: cannot run {command[0]!r}: {error.strerror}")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
    known = (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name))
    numbers = [number for number in known if signal.getsignal(number) != signal.SIG_IGN]
    if hasattr(signal, "sigtimedwait"):
        return _wait_knowing_senders(child, numbers)
    with _passing_on(child, numbers):
        return child.wait()


def _wait_knowing_senders(child: subprocess.Popen[bytes], numbers: list[signal.Signals]) -> int:
    # Threads that NumPy has started could take a signal too, and then the handler passes it on.
    with _passing_on(child, numbers):
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [*numbers, signal.SIGCHLD])
        try:
            while child.poll() is None:
                sent = signal.sigtimedwait([*numbers, signal.SIGCHLD], 0.1)
                if sent and sent.si_signo != signal.SIGCHLD:
                    if sent.si_pid or signal.Signals(sent.si_signo).name not in _FROM_KEYS:
                        child.send_signal(sent.si_signo)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return child.returncode


@contextmanager
def _passing_on(child: subprocess.Popen[bytes], numbers: list[signal.Signals]) -> Iterator[None]:
    def pass_on(number: int, frame: object) -> None:
        if signal.Signals(number).name not in _FROM_KEYS or not _has_the_keyboard():
            child.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _has_the_keyboard() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _show(rows: list[tuple[str, str, int, str]]) -> None:
    if not rows:
        note("texelrt: the command opened no model through onnxruntime's Python interface")
        return
    # Those that stayed on the CPU come first, so that a long table never hides them.
    rows = sorted(rows, key=lambda row: not row[3])
    shown = [(_short(model), *rest) for model, *rest in rows[:_MOST_ROWS]]
    table(["Model", "Ran on", "Runs", "Remark"], shown, stderr=True)
    if len(rows) > _MOST_ROWS:
        note(f"and {len(rows) - _MOST_ROWS} more")


def _short(model: str) -> str:
    """The hub's cache names a model in one folder, and its revision in the next two."""
    parts = Path(model).parts
    for at, part in enumerate(parts):
        if part.startswith("models--") and parts[at + 1 : at + 2] == ("snapshots",):
            return "/".join([*part.split("--")[1:], *parts[at + 3 :]])
    return model.removeprefix(os.path.join(os.getcwd(), ""))


def _end_as(status: int) -> NoReturn:
    """A shell stops its loop only if what it waited for died of the signal."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # which would replace the command's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise typer.Exit(status if status >= 0 else 128 - status)
