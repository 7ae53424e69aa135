"""Real packages, unmodified: once on onnxruntime, and once under `texelrt exec`."""

import json
import wave

import numpy as np
import pytest
from models.environments import PROGRAMS, environment, run

pytestmark = pytest.mark.models

ON_GPU = ("exec", "--backend", "vulkan", "--strict", "--")


@pytest.fixture
def both(pytestconfig):
    """Checks that a program gives the same on texelrt, and returns that with the table's rows."""

    def compare(name, *arguments, options=ON_GPU):
        commands = environment(pytestconfig, name)
        program = PROGRAMS / ("with_optimum.py" if name == "optimum" else "with_onnxruntime.py")
        command = commands / "python", program, *arguments
        theirs, ours = run(*command), run(commands / "texelrt", *options, *command)
        want, got = (json.loads(result.stdout.splitlines()[-1]) for result in (theirs, ours))
        if isinstance(want, str):
            assert got == want
        else:
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)
        return got, rows_of(ours)

    return compare


@pytest.fixture(scope="session")
def exported(pytestconfig):
    """A model as optimum exports it. It is kept in pytest's cache."""

    def export(name, task):
        folder = pytestconfig.cache.mkdir("exported") / name.replace("/", "--")
        if not folder.exists():
            command = environment(pytestconfig, "optimum") / "optimum-cli", "export", "onnx"
            run(*command, "--model", name, "--task", task, f"{folder}.partial")
            folder.with_name(f"{folder.name}.partial").rename(folder)
        return folder

    return export


@pytest.fixture
def whisper(exported):
    return exported("openai/whisper-tiny", "automatic-speech-recognition-with-past")


def rows_of(result):
    table = result.stderr.rpartition("Remark")[2].strip()
    print(table)
    return table.splitlines()


def assert_on_gpu(rows, models=1):
    assert len(rows) >= models and all("(vulkan)" in row for row in rows), rows


@pytest.mark.parametrize(
    ("name", "program"),
    [("optimum", "embeddings"), ("optimum", "sentences"), ("light", "embeddings")],
    ids=["optimum", "sentence-transformers", "fastembed"],
)
def test_embeddings(both, name, program):
    vectors, rows = both(name, program)
    assert np.shape(vectors) == (2, 384)
    assert_on_gpu(rows)


def test_optimum_generates_with_io_binding(both, exported):
    text, rows = both(
        "optimum", "causal", exported("distilbert/distilgpt2", "text-generation-with-past")
    )
    assert len(text.split()) > 10
    assert_on_gpu(rows)


@pytest.mark.parametrize(
    ("name", "program"), [("optimum", "whisper"), ("light", "asr")], ids=["optimum", "onnx-asr"]
)
def test_whisper_transcribes(both, whisper, speech, name, program):
    text, rows = both(name, program, whisper, speech)
    assert "brown fox" in text
    assert_on_gpu(rows, 2)


def test_ddddocr_reads(both):
    text, rows = both("light", "captcha")
    assert text == "k7m42"
    assert_on_gpu(rows)


def test_a_scikit_learn_pipeline_goes_to_onnxruntime(both):
    results, [row] = both("light", "pipeline", options=("exec", "--"))
    assert {result[0] for result in results} == {0, 1, 2}
    assert " onnxruntime " in row and "TreeEnsembleClassifier" in row


def test_pipers_command_speaks(pytestconfig, speak, speech, tmp_path):
    def samples(path):
        with wave.open(str(path)) as file:
            return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15

    result = speak(tmp_path / "ours.wav", environment(pytestconfig, "light") / "texelrt", *ON_GPU)
    np.testing.assert_allclose(samples(tmp_path / "ours.wav"), samples(speech), atol=2e-3)
    assert_on_gpu(rows_of(result))
