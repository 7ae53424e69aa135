"""Runs ONNX's node tests.

python tests/node_suite.py [PATTERN] [--backend gl] [--allow-host] [--quiet] [--trace]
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

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import texelrt.backend


class Outcome(NamedTuple):
    status: str  # "pass", "refused", "random", "WRONG" or "CRASH"
    reason: str = ""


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


def _value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(_value, value))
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


def run_case(case, **options):
    """Only an UnsupportedError is a refusal: every case is a valid model with valid inputs."""
    for inputs, outputs in case.data_sets:
        try:
            with warnings.catch_warnings(action="ignore"):
                results = texelrt.backend.run_model(case.model, _value(list(inputs)), **options)
        except texelrt.UnsupportedError as error:
            return Outcome("refused", str(error))
        except Exception as error:
            return Outcome("CRASH", f"{error!r}\n{traceback.format_exc()}")
        try:
            if case.name.startswith("test_bernoulli"):
                # What is expected is one draw from NumPy's generator, which ONNX does not ask for.
                (got,), (want,) = results, _value(list(outputs))
                _compare(np.where((got == 0) | (got == 1), want, got), want, 0)
                return Outcome("random", "it runs, but the expected values are one draw of NumPy's")
            _compare(list(results), _value(list(outputs)), case.rtol)
        except AssertionError as error:
            return Outcome("WRONG", " ".join(str(error).split())[:160] + f"\n{error}")
    return Outcome("pass")


def main():
    parser = argparse.ArgumentParser(description="Runs ONNX's node tests.")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--backend", default="vulkan")
    parser.add_argument("--allow-host", action="store_true", help="run without strict")
    parser.add_argument("--quiet", action="store_true", help="print no passes")
    parser.add_argument("--trace", action="store_true", help="print tracebacks and wrong values")
    args = parser.parse_args()
    totals = collections.Counter()
    for name, case in cases().items():
        if re.search(args.pattern, name):
            start = time.process_time()
            status, reason = run_case(case, backend=args.backend, strict=not args.allow_host)
            totals[status] += 1
            if status != "pass" or not args.quiet:
                shown = reason if args.trace else reason.partition("\n")[0]
                print(f"{status:8}{time.process_time() - start:5.2f}s {name} {shown}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in totals.most_common()))
    return bool(totals["WRONG"] or totals["CRASH"])


if __name__ == "__main__":
    sys.exit(main())
