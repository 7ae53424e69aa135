"""Searches the lines of a text file by meaning, with MiniLM.

pip install ".[demo]"
python examples/search.py notes.txt "what did we decide about the budget?"
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import texelrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 64


def embed(session, tokenizer, texts):
    """One vector of length 1 for each text. The session serves any batch size and length."""
    encodings = tokenizer.encode_batch(texts)
    ids = np.array([each.ids for each in encodings])
    mask = np.array([each.attention_mask for each in encodings])
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (states,) = session.run(None, feeds)
    vectors = (states * mask[..., None]).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main(path, query):
    lines = [line for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]
    texts = [query, *lines]
    tokenizer = Tokenizer.from_pretrained(REPOSITORY)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    with texelrt.InferenceSession(f"hf://{REPOSITORY}/onnx/model.onnx") as session:
        batches = (texts[at : at + BATCH] for at in range(0, len(texts), BATCH))
        vectors = np.concatenate([embed(session, tokenizer, batch) for batch in batches])
    scores = vectors[1:] @ vectors[0]
    for at in np.argsort(-scores)[:5]:
        print(f"{scores[at]: .3f}  {lines[at]}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
