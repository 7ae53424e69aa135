"""Real vision and audio models, each at two sizes, against onnxruntime's CPU."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw
from support import model_files
from support.gpu_tools import floats, open_session, relative_error

pytestmark = pytest.mark.models


def compare(config, path, *runs):
    reference = onnxruntime.InferenceSession(path)
    with open_session(path, **config) as session:
        for feeds in runs:
            for got, want in zip(session.run(None, feeds), reference.run(None, feeds), strict=True):
                assert relative_error(got, want) < 2e-4


def printed(batch, height, width):
    """Pictures of text, scaled as the OCR models expect. Noise would give empty results."""
    pictures = []
    for number in range(batch):
        picture = Image.new("RGB", (width, height), "white")
        ImageDraw.Draw(picture).text((4, 8), f"Page {number + 17}", "black", font_size=24)
        pictures.append(np.asarray(picture, np.float32).transpose(2, 0, 1) / 127.5 - 1)
    return np.stack(pictures)


def tokens(count, shape):
    return np.random.default_rng(shape).integers(1, count, shape)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("det", [(1, 64, 96), (1, 96, 128)]),
        ("cls", [(1, 48, 192), (2, 48, 96)]),
        ("rec", [(1, 48, 96), (2, 48, 160)]),
    ],
    ids=["det", "cls", "rec"],
)
def test_rapidocr(config, name, shapes):
    path = model_files.in_package("rapidocr", name)
    compare(config, path, *({"x": printed(*shape)} for shape in shapes))


def test_magika(config):
    runs = ({"bytes": tokens(257, (batch, 2048)).astype(np.int32)} for batch in (1, 2))
    compare(config, model_files.in_package("magika", "model"), *runs)


def test_piper_without_noise(config):
    def feeds(length):
        scales = np.array([0, 1, 0], np.float32)  # of the noise, the durations, and their noise
        phonemes = tokens(100, (1, length))
        return {"input": phonemes, "input_lengths": np.array([length]), "scales": scales}

    compare(config, model_files.piper(), feeds(11), feeds(17))


def test_detr(config):
    def feeds(height, width):
        mask = np.ones((1, height, width), np.int64)
        mask[..., 64:] = 0
        return {"pixels": floats(1, 3, height, width), "mask": mask}

    compare(config, model_files.detr(), feeds(64, 96), feeds(96, 80))


def test_vit(config):
    compare(config, model_files.vit(), *({"pixels": floats(n, 3, 224, 224)} for n in (1, 2)))


def test_whisper_encoder(config):
    runs = ({"features": floats(batch, 80, 3000)} for batch in (1, 2))
    compare(config, model_files.whisper_encoder(), *runs)


def test_whisper_decoder(config):
    def feeds(length, frames):
        return {"tokens": tokens(50000, (1, length)), "audio": floats(1, frames, 384)}

    compare(config, model_files.whisper_decoder(), feeds(4, 50), feeds(7, 60))
