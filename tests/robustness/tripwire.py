"""Does what a signal handler might, at a chosen line of texelrt's code."""

import os
import sys
from contextlib import contextmanager

import texelrt

SOURCE = os.path.dirname(texelrt.__file__)


class Interruption(BaseException):
    """No code of ours can have a special case for it."""


@contextmanager
def at_each_line(visit):
    """Calls `visit` with the file and number of each line that this thread is about to run."""

    def line(frame, event, argument):
        if event == "line":
            visit((frame.f_code.co_filename, frame.f_lineno))
        return line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: line if frame.f_code.co_filename.startswith(SOURCE) else None)
    try:
        yield
    finally:
        sys.settrace(before)


def moments(action, repeats=2):
    """Each line that `action` runs, with each count of earlier visits below `repeats`."""
    visits = {}
    with at_each_line(lambda line: visits.update({line: visits.get(line, 0) + 1})):
        action()
    return [(line, n) for line, count in visits.items() for n in range(min(count, repeats))]


def interrupt():
    raise Interruption


def tripped(action, moment, handler=interrupt):
    """Runs `action`, and calls `handler` at `moment`. Gives whether that moment came."""
    visits = []

    def visit(line):
        if line == moment[0]:
            visits.append(line)
            if len(visits) == moment[1] + 1:
                handler()

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # for those in finalizers
    try:
        with at_each_line(visit):
            action()
    except Interruption:
        pass
    finally:
        sys.unraisablehook = hook
    return len(visits) > moment[1]
