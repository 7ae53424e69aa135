"""Watches memory over many runs and sessions, and repeats a model to see that its bits stay.

The long mode: PYTHONPATH=src:tests:. python -m robustness.soak vulkan --repeat minilm-f32.onnx
"""

import argparse
import gc
import os
import random
from pathlib import Path

import numpy as np
from onnx.helper import make_node
from support.gpu_tools import CONFIGS, floats, model_of, open_session

ROWS = floats(64, 64, 8)


def model():
    nodes = [
        make_node("Mul", ["x", "w"], ["scaled"]),
        make_node("ReduceSum", ["scaled", "axes"], ["y"], keepdims=0),
    ]
    constants = {"w": np.full(8, 2, np.float32), "axes": np.array([2])}
    return model_of(nodes, {"x": ROWS}, constants=constants, shapes={"x": ["batch", "length", 8]})


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _run(session, x):
    (y,) = session.run(None, {"x": x})
    assert np.abs(y - 2 * x.sum(axis=2)).max() < 1e-4


def growth_over_runs(count, options):
    """Of the host's and the device's memory, after the first tenth of the runs."""
    rng = random.Random(0)
    with open_session(model(), **options) as session:
        _run(session, ROWS)
        for at in range(count):
            if at == count // 10:
                host, device = resident_bytes(), session.stats.device_bytes
            _run(session, ROWS[: rng.randint(1, 64), : rng.randint(1, 64)])
        return resident_bytes() - host, session.stats.device_bytes - device


def growth_over_sessions(count, options):
    """Of the host's memory after the first fifth, and what all sessions kept of the device's."""
    kept = 0
    for at in range(count):
        if at == count // 5:
            host = resident_bytes()
        with open_session(model(), **options) as session:
            _run(session, ROWS)
        kept += session.stats.device_bytes
    return resident_bytes() - host, kept


def distinct_results(source, feeds, count, options):
    with open_session(source, **options) as session:
        return len({session.run(None, feeds)[0].tobytes() for _ in range(count)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", choices=CONFIGS)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--repeat", metavar="FILE", help="the benchmarks' MiniLM, run 1,000 times")
    given = parser.parse_args()
    options = CONFIGS[given.config]
    for count, what, growth in (
        (given.runs, "runs", growth_over_runs),
        (given.sessions, "sessions", growth_over_sessions),
    ):
        if count:
            host, device = growth(count, options)
            print(f"{given.config}, {count:,} {what}: host {host:+,} bytes, device {device:+,}")
    for precision in ("f32", "f16") if given.repeat else ():
        from benchmarks.workloads import WORKLOADS

        feeds = WORKLOADS["minilm-30x128"].feeds()
        count = distinct_results(given.repeat, feeds, 1000, options | {"precision": precision})
        print(f"{given.config}, 1,000 repeats in {precision}: {count} distinct results")


if __name__ == "__main__":
    main()
