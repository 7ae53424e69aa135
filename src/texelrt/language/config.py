"""A model's sizes, checked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from texelrt.errors import ModelError, UnsupportedError


def positive(settings: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = default if settings.get(name) is None else settings[name]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ModelError(f"the model's {name} must be a positive number, not {value!r:.60}")
    return value


class Config:
    """`settings` has the names of transformers' config.json, for a GGUF file too."""

    def __init__(self, settings: Mapping[str, Any], is_gguf: bool, context: int | None) -> None:
        self.settings, self.is_gguf = settings, is_gguf
        self.layers = self.count("num_hidden_layers")
        self.width = self.count("hidden_size")
        self.hidden = self.count("intermediate_size")
        self.heads = self.count("num_attention_heads")
        self.shared_heads = self.count("num_key_value_heads", self.heads)
        self.head = self.count("head_dim", self.width // self.heads)
        self.epsilon = positive(settings, "rms_norm_eps")
        self.trained_context = self.count("max_position_embeddings", 4096)
        self.context = context or min(4096, self.trained_context)
        if self.heads % self.shared_heads:
            raise ModelError(f"{self.heads} heads cannot share {self.shared_heads} heads of keys")
        if str(settings.get("num_local_experts") or 1) != "1":
            raise UnsupportedError("mixtures of experts do not run as language models")
        if settings.get("is_causal") is False or settings.get("use_bidirectional_attention"):
            raise UnsupportedError("this model attends both ways, so it cannot generate text")

    def count(self, name: str, default: int | None = None) -> int:
        value = positive(self.settings, name, default)
        if value != int(value) or value >= 2**31:
            raise ModelError(f"the model's {name} cannot be {value!r}")
        return int(value)

    def require(self, name: str, *allowed: Any) -> None:
        """For a setting that the family's code takes for granted."""
        if str(self.settings.get(name)) not in map(str, (None, *allowed)):
            raise UnsupportedError(f"a model whose {name} is {self.settings[name]!r} does not run")

    def window(self, layer: int, by_default: bool = True) -> int | None:
        """How many keys a query sees in this layer, if not all."""
        if (kinds := self.settings.get("layer_types")) is not None:
            if not isinstance(kinds, list) or len(kinds) != self.layers:
                raise ModelError(f"the model's layer_types do not list {self.layers} layers")
            by_default = kinds[layer] == "sliding_attention"
        sliding = by_default and self.settings.get("sliding_window")
        return self.count("sliding_window") if sliding else None
