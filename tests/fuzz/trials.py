"""Runs one random graph on one target, and compares it with onnxruntime."""

import random
import warnings

import numpy as np
from support.gpu_tools import CONFIGS, open_session, reference
from support.profiles import PROFILES, lowered, simulated

from fuzz.graphs import is_large, is_long
from fuzz.guards import guarded
from fuzz.steps import random_case

# A back end's configuration, a simulated device that the seed picks, or the host.
TARGETS = [*CONFIGS, "simulated", "host"]
# A weak device, with bindings so small that the larger tensors are cut into pieces.
_WEAK = {"invocations": 128, "shared_bytes": 16384, "bindings": 8, "binding_bytes": 2**15}
_WEAK |= {"subgroup": 0, "matrix": None}


def settings(seed, target):
    rng = random.Random(f"settings {seed}")
    chosen = {"precision": rng.choice(["f32", "f32", "f16"]), "fuses": rng.random() < 0.8}
    chosen["shape_uniforms"] = rng.random() < 0.9
    chosen["replan"] = seed % 4 == 1
    if target == "simulated":
        names = [name for name in PROFILES if name != "cramped" or not is_long(seed)]
        return chosen | {"profile": rng.choice(names)}
    return chosen | ({"limits": _WEAK} if rng.random() < 0.15 and not is_large(seed) else {})


def _session(model, target, fuses, profile=None, limits=None, **options):
    if profile:
        session = simulated(model, PROFILES[profile], **options)
    elif target == "host":
        session = open_session(model, backend="host", strict=False)
    else:
        session = lowered(model, limits or {}, **CONFIGS[target], **options)
    session._context.fuses = fuses
    return session


def trial(seed, target):
    """Each shape runs twice in the room that the one before it left, and the first comes back."""
    model, runs = random_case(seed)
    chosen, peer = settings(seed, target), reference(model)
    tolerance = 1e-4 if chosen["precision"] == "f32" else 2e-2
    with (
        guarded(apart=seed % 3 == 0),
        _session(model, target, **chosen) as session,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*too large for f16")
        for feeds in (*runs, runs[0]):
            first, again = session.run(None, feeds), session.run(None, feeds)
            assert_alike(first, peer.run(None, feeds), tolerance)
            # A plan that was built meanwhile may add in another order.
            assert_alike(again, first, tolerance if chosen["replan"] else 0)


def assert_alike(results, wanted, tolerance):
    for got, want in zip(results, wanted, strict=True):
        if want.dtype.kind == "f":
            masked = ~(np.abs(want) < 5000)  # these must not widen the tolerance of the rest
            most = tolerance * np.abs(want[~masked]).max(initial=1)
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            np.testing.assert_allclose(got[~masked], want[~masked], rtol=0, atol=most)
            np.testing.assert_allclose(got[masked], want[masked], rtol=tolerance)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
