"""Times a model as llama-bench does: seeded ids, after a cache that holds so many."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from texelrt.language.decoder import Decoder
from texelrt.language.sampling import Sampler


@dataclass
class Speed:
    tokens_a_second: float  # the median of the runs
    ids: list[int]  # all that the last run's cache held, and then the last token that it chose
    chosen: int  # how many of those the model chose


def measure(decoder: Decoder, depth: int, prompt: int, tokens: int, runs: int) -> Speed:
    """Of reading `prompt` ids and choosing `tokens`, of which one must be 1.

    One more run comes first, in which plans are made and the device's clocks rise.
    """
    random = np.random.default_rng(0)
    before = random.integers(0, decoder.vocabulary, depth).tolist()
    if before:
        next(decoder.tokens(before, Sampler()))
    times = []
    for _ in range(runs + 1):
        decoder.forget(depth)
        ids = before + random.integers(0, decoder.vocabulary, prompt).tolist()
        start = perf_counter()
        chosen = list(itertools.islice(decoder.tokens(ids, Sampler()), tokens))
        times.append(perf_counter() - start)
    return Speed(prompt * tokens / statistics.median(times[1:] or times), ids + chosen, tokens)
