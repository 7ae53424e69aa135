"""One call moves a whole model or pipeline, with PyTorch's results."""

import json
import os

import numpy as np
import pytest
from models.environments import PROGRAMS, environment, run

pytestmark = pytest.mark.models


@pytest.fixture
def moved(pytestconfig, tmp_path):
    """Runs a program in two processes, checks what holds for all, and gives the first's facts."""

    def check(*arguments):
        command = environment(pytestconfig, "torch") / "python", PROGRAMS / "with_pytorch.py"
        env = {**os.environ, "TEXELRT_CACHE_DIR": str(tmp_path)}
        first, second = (
            json.loads(run(*command, *arguments, env=env).stdout.splitlines()[-1]) for _ in range(2)
        )
        for facts in first, second:
            if isinstance(facts["want"], str):
                assert facts["got"] == facts["want"]
            else:
                np.testing.assert_allclose(facts["got"], facts["want"], rtol=1e-3, atol=1e-4)
            assert not facts["in_pytorch"]
            assert 0.7 * facts["size"] < facts["weight_bytes"] <= 1.2 * facts["size"]
        assert first["exports"] and not second["exports"]
        print({name: fact for name, fact in second.items() if name not in ("got", "want")})
        return first

    return check


def test_whisper_transcribes(moved, speech):
    facts = moved("whisper", speech)
    assert "brown fox" in facts["got"]
    assert set(facts["on_gpu"]) == {"model", "model.model.encoder"}
    assert len(facts["uploads"]) > 5 and max(facts["uploads"]) < 100_000


def test_t5_translates_with_beams(moved):
    facts = moved("t5")
    assert "Haus" in facts["got"]
    assert len(facts["on_gpu"]) == 2
    assert len(facts["uploads"]) > 3 and max(facts["uploads"]) < 100_000


def test_minilm_encodes(moved):
    facts = moved("minilm")
    assert np.shape(facts["got"]) == (2, 384)
    assert list(facts["on_gpu"].values()) == [1]


def test_a_diffusion_pipeline_draws(moved):
    facts = moved("diffusion")
    assert np.std(facts["got"]) > 0.05
    assert {"text_encoder", "unet", "vae.decoder"} <= set(facts["on_gpu"])
