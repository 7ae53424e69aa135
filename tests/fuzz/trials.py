"""Runs one random graph on one target, and compares it with onnxruntime."""

import random

import numpy as np
from gpu_tools import CONFIGS, open_session, reference
from profiles import PROFILES, simulated

from fuzz.guards import guarded
from fuzz.steps import random_case

# A back end's configuration, a simulated device that the seed picks, or the host.
TARGETS = [*CONFIGS, "simulated", "host"]


def settings(seed, target):
    rng = random.Random(f"settings {seed}")
    chosen = {"precision": rng.choice(["f32", "f32", "f16"]), "fuses": rng.random() < 0.8}
    chosen["shape_uniforms"] = rng.random() < 0.9
    return chosen | ({"profile": rng.choice(list(PROFILES))} if target == "simulated" else {})


def _session(model, target, fuses, profile=None, **options):
    if profile:
        session = simulated(model, PROFILES[profile], **options)
    elif target == "host":
        session = open_session(model, backend="host", strict=False)
    else:
        session = open_session(model, **CONFIGS[target], **options)
    session._context.fuses = fuses
    return session


def trial(seed, target):
    """Each shape runs twice in the room that the one before it left, and the first comes back."""
    model, runs = random_case(seed)
    chosen, peer = settings(seed, target), reference(model)
    tolerance = 1e-4 if chosen["precision"] == "f32" else 2e-2
    with guarded(apart=seed % 3 == 0), _session(model, target, **chosen) as session:
        for feeds in (*runs, runs[0]):
            first, again = session.run(None, feeds), session.run(None, feeds)
            assert_alike(first, peer.run(None, feeds), tolerance)
            assert_alike(again, first, 0)


def assert_alike(results, wanted, tolerance):
    for got, want in zip(results, wanted, strict=True):
        if want.dtype.kind == "f":
            most = tolerance * np.abs(want).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=0, atol=most, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
