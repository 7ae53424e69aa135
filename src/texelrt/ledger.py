"""Where each model ran, over all the processes of one `texelrt exec`.

An entry is a file: a line of JSON, and then a byte for each run. Appending needs no lock, and
nothing is lost when a process is killed.
"""

from __future__ import annotations

import json
import os
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

folder: str | None = None  # set in the processes of `texelrt exec`


class Entry:
    def __init__(self, model: str, where: str, remark: str) -> None:
        self._path = folder and os.path.join(folder, uuid.uuid4().hex)
        self._append(json.dumps([model, where, remark]).encode() + b"\n")

    def count_run(self) -> None:
        self._append(b".")

    def _append(self, data: bytes) -> None:
        if self._path:
            # A process may outlive the command, and the folder with it.
            with suppress(OSError), open(self._path, "ab", buffering=0) as file:
                file.write(data)


def rows(ledger: str) -> list[tuple[str, str, int, str]]:
    """The model, where it ran, how often, and a remark."""
    runs: Counter[tuple[str, str, str]] = Counter()
    for path in Path(ledger).iterdir():
        line, ended, marks = path.read_bytes().partition(b"\n")
        if ended:
            model, where, remark = json.loads(line)
            runs[model, where, remark] += len(marks)
    ran = {model for (model, _, _), count in runs.items() if count}
    return [
        (model, where, count, remark)
        for (model, where, remark), count in sorted(runs.items())
        if count or model not in ran
    ]
