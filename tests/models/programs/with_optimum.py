"""Programs that know only optimum and sentence-transformers. Each prints its result as JSON."""

import json
import sys
import wave

import numpy as np

TEXTS = ["A shader runs on any GPU.", "The cat sat on the mat, and would not be moved."]


def embeddings():
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    model = ORTModelForFeatureExtraction.from_pretrained(
        name, subfolder="onnx", file_name="model.onnx"
    )
    tokens = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    return model(**tokens).last_hidden_state[:, 0].tolist()


def causal(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    model = ORTModelForCausalLM.from_pretrained(folder, use_io_binding=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("The capital of France is", return_tensors="pt")
    return tokenizer.decode(model.generate(**tokens, max_new_tokens=12, do_sample=False)[0])


def whisper(folder, speech):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from scipy.signal import resample_poly
    from transformers import AutoProcessor

    with wave.open(speech) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        samples = resample_poly(samples, 16000, file.getframerate())
    processor = AutoProcessor.from_pretrained(folder)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    tokens = ORTModelForSpeechSeq2Seq.from_pretrained(folder).generate(features, language="en")
    return processor.decode(tokens[0], skip_special_tokens=True)


def sentences():
    from sentence_transformers import SentenceTransformer

    options = {"file_name": "onnx/model.onnx"}
    model = SentenceTransformer("Xenova/all-MiniLM-L6-v2", backend="onnx", model_kwargs=options)
    return model.encode(TEXTS).tolist()


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
