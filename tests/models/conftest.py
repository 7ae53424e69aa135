import pytest
from models.environments import environment, run

SENTENCE = "The quick brown fox jumps over the lazy dog."


@pytest.fixture(scope="session")
def speak(pytestconfig):
    """Piper's command, with no noise, so that two runs can be compared."""
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    _, model = (hf_hub_download("rhasspy/piper-voices", voice + end) for end in (".json", ""))
    piper = environment(pytestconfig, "light") / "piper"
    still = ["--noise-scale", "0", "--noise-w-scale", "0"]
    return lambda path, *prefix: run(
        *prefix, piper, "-m", model, "-f", path, *still, input=SENTENCE
    )


@pytest.fixture(scope="session")
def speech(speak, tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    speak(path)
    return path
