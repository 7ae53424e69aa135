"""Build the missing networks side by side, into a folder that serves as a cache."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.isolation import Failure, measure_each
from benchmarks.workloads import Workload

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
TIMEOUT = 900
# The exporter copies the weights many times. Reusing that memory more than halves a large build.
KEEP_MEMORY = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"


def ensure_built(workloads: Iterable[Workload], folder: Path) -> None:
    missing = sorted({w.network for w in workloads if not w.reference_path(folder).exists()})
    if not missing:
        return
    start = time.perf_counter()
    folder.mkdir(parents=True, exist_ok=True)
    jobs = min(len(missing), CORES)
    # The small networks end early, and leave their cores to the large ones.
    tasks = [partial(_build, name, folder, min(CORES, 8)) for name in missing]
    with mock.patch.dict(os.environ, GLIBC_TUNABLES=KEEP_MEMORY):
        for name, result in zip(missing, measure_each(tasks, jobs, TIMEOUT), strict=True):
            if isinstance(result, Failure):
                sys.exit(f"Building {name} {result.reason}")
    seconds = time.perf_counter() - start
    print(f"Built {', '.join(missing)} in {folder} ({seconds:.0f} s)", file=sys.stderr)


def _build(name: str, folder: Path, threads: int) -> Iterator[None]:
    from benchmarks.export import write_network

    write_network(name, folder, threads)
    # All the work is set-up, which is the step that runs side by side.
    yield
    yield
