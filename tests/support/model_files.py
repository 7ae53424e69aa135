"""Finds, downloads or exports the files of real vision and audio models."""

import importlib.metadata
from functools import wraps
from pathlib import Path

import platformdirs
from huggingface_hub import hf_hub_download

FOLDER = platformdirs.user_cache_path("texelrt-test-models")


def in_package(package, name):
    """The one ONNX file of an installed package that has `name` in its path."""
    (file,) = (f for f in importlib.metadata.files(package) if f.match(f"*{name}*.onnx"))
    return Path(file.locate())


def piper():
    return hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )


def exported(describe):
    """Exports once. `describe` gives a module, a call of it, its inputs and their free axes."""

    @wraps(describe)
    def path():
        target = FOLDER / f"{describe.__name__}.onnx"
        if not target.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            _export(target.with_suffix(".part"), *describe())
            target.with_suffix(".part").rename(target)
        return target

    return path


def _export(path, model, call, examples, axes):
    import torch

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return call(*inputs)

    with torch.no_grad():
        torch.onnx.export(
            Positional().eval(),
            tuple(torch.ones(shape, dtype=getattr(torch, t)) for shape, t in examples.values()),
            path,
            input_names=list(examples),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


@exported
def vit():
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    examples = {"pixels": ((1, 3, 224, 224), "float32")}
    return model, lambda pixels: model(pixels).logits, examples, {"pixels": {0: "batch"}}


# The published backbone has timm's names. With transformers' own ResNet, timm is not needed.
_RESNET_NAMES = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    **{rf"layer{n + 1}\.": f"encoder.stages.{n}.layers." for n in range(4)},
    **{rf"conv{n + 1}\.": f"layer.{n}.convolution." for n in range(3)},
    **{rf"bn{n + 1}\.": f"layer.{n}.normalization." for n in range(3)},
    r"downsample\.0\.": "shortcut.convolution.",
    r"downsample\.1\.": "shortcut.normalization.",
}


@exported
def detr():
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig.from_pretrained("facebook/detr-resnet-50")
    config.backbone_config = ResNetConfig(out_indices=[1, 2, 3, 4])
    model, loading = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50",
        config=config,
        key_mapping=_RESNET_NAMES,
        output_loading_info=True,
    )
    assert not loading["missing_keys"]

    def call(pixels, mask):
        result = model(pixels, mask)
        return result.logits, result.pred_boxes

    examples = {"pixels": ((1, 3, 96, 128), "float32"), "mask": ((1, 96, 128), "int64")}
    axes = {
        "pixels": {0: "batch", 2: "height", 3: "width"},
        "mask": {0: "batch", 1: "height", 2: "width"},
    }
    return model, call, examples, axes


def _whisper():
    from transformers import WhisperForConditionalGeneration

    return WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


@exported
def whisper_encoder():
    model = _whisper().get_encoder()
    examples = {"features": ((1, 80, 3000), "float32")}
    return model, lambda features: model(features)[0], examples, {"features": {0: "batch"}}


@exported
def whisper_decoder():
    model = _whisper()

    def call(tokens, audio):
        mask = tokens.new_ones(tokens.shape)
        inputs = {"decoder_input_ids": tokens, "decoder_attention_mask": mask}
        return model(**inputs, encoder_outputs=(audio,), use_cache=False).logits

    examples = {"tokens": ((1, 4), "int64"), "audio": ((1, 50, 384), "float32")}
    axes = {"tokens": {0: "batch", 1: "length"}, "audio": {0: "batch", 1: "frames"}}
    return model, call, examples, axes
