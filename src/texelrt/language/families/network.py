"""What all the families have in common: an embedding, layers, a norm and the logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import texelrt.numpy as xp
from texelrt.language.layers import Cache, Linear, Norm, values_of
from texelrt.language.parts import NAMES, Parts
from texelrt.tensors.tensor import Tensor

Layer = Callable[[Tensor, Cache, int], Tensor]


class Network:
    names: ClassVar[Mapping[str, str]] = NAMES
    defaults: ClassVar[Mapping[str, Any]] = {}  # for the settings that a file leaves out

    def __init__(self, parts: Parts) -> None:
        config, table = parts.config, parts.weights.get("token_embd.weight")
        self.config, self.vocabulary = config, table.shape[0] if table and table.shape else 0
        self.table = parts.weight("token_embd.weight", self.vocabulary, config.width)
        self.layers = [self.layer(parts, at) for at in range(config.layers)]
        self.norm = self.last_norm(parts)
        if "output.weight" in parts.weights or config.settings.get("tie_word_embeddings") is False:
            self.output = parts.linear("output", config.width, self.vocabulary)
        else:
            self.output = Linear(self.table, None)

    def layer(self, parts: Parts, at: int) -> Layer:
        raise NotImplementedError

    def last_norm(self, parts: Parts) -> Norm:
        return parts.norm("output_norm", self.config.width)

    def embed(self, ids: Tensor) -> Tensor:
        return xp.take(values_of(self.table), ids, axis=0)

    def states(self, ids: Tensor, caches: Sequence[Cache], at: int) -> Tensor:
        """Of tokens that follow the first `at` of the caches."""
        x = self.embed(ids)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cache, at)
        return x

    def logits(self, states: Tensor) -> Tensor:
        return self.output(self.norm(states))
