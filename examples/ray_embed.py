"""Adds an embedding to each row of a Parquet file with a column "text", using Ray Data.

pip install ".[demo]" "ray[data]"
python examples/ray_embed.py texts.parquet embedded/
"""

import sys

import numpy as np
import ray
from tokenizers import Tokenizer

import texelrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


class Embedder:
    """Each actor gets a pickled copy of the session, which reopens on the actor's device."""

    def __init__(self, session, tokenizer):
        self.session, self.tokenizer = session, tokenizer

    def __call__(self, batch):
        encodings = self.tokenizer.encode_batch([text or "" for text in batch["text"]])
        ids = np.array([each.ids for each in encodings])
        mask = np.array([each.attention_mask for each in encodings])
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = self.session.run(None, feeds)
        vectors = (states * mask[..., None]).sum(axis=1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return {**batch, "embedding": vectors.astype(np.float32)}


def embed(rows, session, tokenizer, actors=2):
    return rows.map_batches(
        Embedder,
        fn_constructor_args=(session, tokenizer),
        batch_size=64,
        compute=ray.data.ActorPoolStrategy(size=actors),
    )


def main(source, target):
    tokenizer = Tokenizer.from_pretrained(REPOSITORY)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    session = texelrt.InferenceSession(f"hf://{REPOSITORY}/onnx/model.onnx")
    embed(ray.data.read_parquet(source), session, tokenizer).write_parquet(target)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
