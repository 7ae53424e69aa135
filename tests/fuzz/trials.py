"""Runs one random graph on one target, and compares it with onnxruntime."""

import random

import numpy as np
from gpu_tools import CONFIGS, expected, open_session
from profiles import PROFILES, simulated

from fuzz.steps import random_case

# A back end's configuration, or "simulated" for a simulated device that the seed picks.
TARGETS = [*CONFIGS, "simulated"]


def settings(seed, target):
    rng = random.Random(f"settings {seed}")
    chosen = {"precision": rng.choice(["f32", "f32", "f16"]), "fuses": rng.random() < 0.8}
    chosen["shape_uniforms"] = rng.random() < 0.9
    return chosen | ({"profile": rng.choice(list(PROFILES))} if target == "simulated" else {})


def _session(model, target, fuses, profile=None, **options):
    if profile:
        session = simulated(model, PROFILES[profile], **options)
    else:
        session = open_session(model, **CONFIGS[target], **options)
    session._context.fuses = fuses
    return session


def trial(seed, target):
    """Each shape runs on the memory that the one before it left, and the first runs again last."""
    model, runs = random_case(seed)
    chosen = settings(seed, target)
    wanted = [expected(model, feeds) for feeds in runs]
    with _session(model, target, **chosen) as session:
        results = [session.run(None, feeds) for feeds in runs]
        for got, want in zip(results, wanted, strict=True):
            assert_alike(got, want, 1e-4 if chosen["precision"] == "f32" else 2e-2)
        assert_alike(
            session.run(None, runs[0]), results[0], 1e-4 if chosen["precision"] == "f32" else 2e-2
        )


def assert_alike(results, wanted, tolerance):
    for got, want in zip(results, wanted, strict=True):
        if want.dtype.kind == "f":
            most = tolerance * np.abs(want).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=0, atol=most, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
