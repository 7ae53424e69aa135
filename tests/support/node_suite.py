"""Runs ONNX's node tests.

python tests/support/node_suite.py [PATTERN] [--backend gl] [--allow-host] [--record] [--help]
"""

import argparse
import collections
import functools
import os
import pickle
import re
import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import platformdirs
from onnx import numpy_helper

sys.path.insert(0, str(Path(__file__).parents[2] / "src"))

import texelrt.backend

_LABELS = r" \('[^)]*\)| '[^']*'(?= would)"


class Outcome(NamedTuple):
    status: str  # "pass", "refused", "inexact", "random", "WRONG" or "CRASH"
    reason: str = ""

    @property
    def summary(self):
        """The outcome without the names of nodes, as the lists have it."""
        reason = self.reason.rpartition("; a GPU holds ")
        text = f"a GPU holds {reason[2]}" if reason[1] else re.sub(_LABELS, "", self.reason)
        return f"{self.status}: {text}"


def list_path(strict):
    return Path(__file__).with_name("node_cases") / ("strict.txt" if strict else "with-host.txt")


def listed(strict):
    """The summary of each case that does not pass. Names are indented below what they share."""
    found, summary = {}, None
    for line in list_path(strict).read_text().splitlines():
        if line.startswith(" "):
            found[line.strip()] = summary
        else:
            summary = line
    return found


def record(summaries, strict):
    lines = []
    for summary in sorted(set(summaries.values())):
        lines += [summary, *(f"    {n}" for n in sorted(summaries) if summaries[n] == summary)]
    list_path(strict).write_text("".join(f"{line}\n" for line in lines))


@functools.cache
def cases():
    """Each case by its name. ONNX takes seconds to make them, so they are kept on disk."""
    versions = f"{onnx.__version__}-{np.__version__}-{ml_dtypes.__version__}"
    path = platformdirs.user_cache_path("texelrt-tests") / f"node-cases-{versions}.pickle"
    if not path.exists():
        from onnx.backend.test.case.node import collect_testcases

        with warnings.catch_warnings(action="ignore"):
            made = {case.name.removeprefix("test_"): case for case in collect_testcases(None)}
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(dict(sorted(made.items()))))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def as_arrays(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(as_arrays, value))
    return None if value is None else np.asarray(value)


def _compare(got, want, rtol):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list) and len(got) == len(want), "the sequences' lengths differ"
        for pair in zip(got, want, strict=True):
            _compare(*pair, rtol)
    elif want.dtype.kind in "OU":
        assert got.tolist() == want.tolist(), f"got {got.tolist()}, not {want.tolist()}"
    else:
        assert isinstance(got, np.ndarray), f"got a {type(got).__name__}"
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"got {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
        )
        if "float" not in want.dtype.name:
            np.testing.assert_array_equal(got, want)
            return
        half = want.dtype.name in ("float16", "bfloat16")
        rtol, atol = (max(rtol, 4e-3), 1e-3) if half else (rtol, 1e-5)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)


def judged(case, results, wanted):
    if case.name.startswith("test_bernoulli"):
        (got,), (want,) = results, wanted
        _compare(np.where((got == 0) | (got == 1), want, got), want, 0)
        return Outcome("random", "it runs, but what is expected is one draw of NumPy's generator")
    try:
        _compare(results, wanted, case.rtol)
    except AssertionError:
        if getattr(wanted[0], "dtype", None) != ml_dtypes.bfloat16:
            raise
        _compare(results, wanted, 2**-6)  # what ONNX's own runner allows
        return Outcome("inexact", "within two steps of bfloat16, in which NumPy did every sum")
    return Outcome("pass")


def run_case(case, **options):
    """Only an UnsupportedError is a refusal: every case is a valid model with valid inputs."""
    ((inputs, outputs),) = case.data_sets
    try:
        with warnings.catch_warnings(action="ignore"):
            results = texelrt.backend.run_model(case.model, as_arrays(list(inputs)), **options)
    except texelrt.UnsupportedError as error:
        return Outcome("refused", str(error))
    except Exception as error:
        return Outcome("CRASH", f"{error!r}\n{traceback.format_exc()}")
    try:
        return judged(case, list(results), as_arrays(list(outputs)))
    except AssertionError as error:
        return Outcome("WRONG", " ".join(str(error).split())[:160] + f"\n{error}")


def main():
    parser = argparse.ArgumentParser(description="Runs ONNX's node tests.")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--backend", default="vulkan")
    parser.add_argument("--allow-host", action="store_true", help="run without strict")
    parser.add_argument("--quiet", action="store_true", help="print no passes")
    parser.add_argument("--trace", action="store_true", help="print tracebacks and wrong values")
    parser.add_argument("--record", action="store_true", help="update the list in node_cases")
    args = parser.parse_args()
    strict, totals = not args.allow_host, collections.Counter()
    summaries = listed(strict)
    for name, case in cases().items():
        if re.search(args.pattern, name):
            start = time.process_time()
            status, reason = outcome = run_case(case, backend=args.backend, strict=strict)
            totals[status] += 1
            summaries.pop(name, None)
            if status not in ("pass", "WRONG", "CRASH"):
                summaries[name] = outcome.summary
            if status != "pass" or not args.quiet:
                shown = reason if args.trace else reason.partition("\n")[0]
                print(f"{status:8}{time.process_time() - start:5.2f}s {name} {shown}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in totals.most_common()))
    if args.record:
        record(summaries, strict)
    return bool(totals["WRONG"] or totals["CRASH"])


if __name__ == "__main__":
    sys.exit(main())
