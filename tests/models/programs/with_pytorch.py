"""Hugging Face's libraries, moved with one call. Prints what a test needs to judge, as JSON."""

import json
import sys
import threading
import time
import wave

import numpy as np
import torch

import texelrt

TEXTS = ["A shader runs on any GPU.", "The cat sat on the mat, and would not be moved."]
moved, uploads, spent = [], [], []


def cpu_seconds():
    """Of Python's threads. A software driver runs its shaders on threads of its own."""
    clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate())
    return sum(map(time.clock_gettime, clocks))


def timed(function):
    def call(*arguments, **keywords):
        start = cpu_seconds()
        result = function(*arguments, **keywords)
        spent.append(cpu_seconds() - start)
        return result

    return call


def time_texelrt():
    """Dynamo's tracing is PyTorch's own time. It enters texelrt by these two."""
    from texelrt.pytorch import compiled, piece

    compiled.compile_graph, piece.Piece.run = timed(compiled.compile_graph), timed(piece.Piece.run)


def watch(tokens, scores):
    """A logits processor, so it is called after each step of decoding."""
    uploads.extend(texelrt.pytorch.counts(model).uploaded_bytes for model in moved)
    return scores


def whisper(speech):
    from scipy.signal import resample_poly
    from transformers import pipeline

    with wave.open(speech) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        samples = resample_poly(samples, 16000, file.getframerate()).astype(np.float32)
    pipe = pipeline("automatic-speech-recognition", "openai/whisper-tiny", dtype=torch.float32)
    options = {"language": "en", "num_beams": 1, "logits_processor": [watch]}
    return pipe, [pipe.model], lambda: pipe(samples, generate_kwargs=options)["text"]


def t5():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokens = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")

    def translate():
        best = model.generate(**tokens, num_beams=4, max_new_tokens=20, logits_processor=[watch])
        return tokenizer.decode(best[0])

    return model, [model], translate


def minilm():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    return model, [model], lambda: model.encode(TEXTS).tolist()


def diffusion():
    """Stable Diffusion's parts, small and with random weights."""
    from diffusers import (
        AutoencoderKL,
        DDIMScheduler,
        StableDiffusionPipeline,
        UNet2DConditionModel,
    )
    from transformers import AutoTokenizer, CLIPTextConfig, CLIPTextModel

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2", model_max_length=16)
    text = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    unet = UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    )
    vae = AutoencoderKL(
        block_out_channels=(32, 64),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    parts = [part.eval() for part in (vae, CLIPTextModel(text), unet)]
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = StableDiffusionPipeline(
        *parts[:2], tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )

    def draw():
        seed = torch.Generator().manual_seed(1)
        return pipe(TEXTS[0], num_inference_steps=3, generator=seed, output_type="np")[0].tolist()

    return pipe, parts, draw


whole, modules, work = globals()[sys.argv[1]](*sys.argv[2:])
want = work()
start = cpu_seconds()
timed(time_texelrt)()
moved.append(timed(texelrt.accelerate)(whole, backend="vulkan", strict=True))
got = work()
weights = {x.data_ptr(): x.nbytes for module in modules for x in module.state_dict().values()}
facts = {
    "want": want,
    "got": got,
    "size": sum(weights.values()),
    "seconds": sum(spent),
    "seconds_with_pytorch": cpu_seconds() - start,
    "uploads": np.diff(uploads).tolist(),
}
print(json.dumps(facts | vars(texelrt.pytorch.counts(whole))))
