"""The angles of rotary embeddings, with the ways to stretch them over a long context."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from texelrt.errors import ModelError, UnsupportedError
from texelrt.language.config import Config, positive
from texelrt.primitives.types import Array

Rule = Mapping[str, Any]
_TRAINED = "original_max_position_embeddings"


def rule_of(config: Config, kind: str = "full_attention") -> Rule:
    """Old files have these settings among the others, and new ones have them for each kind."""
    given = config.settings.get("rope_parameters") or config.settings.get("rope_scaling") or {}
    if not isinstance(given, dict) or not isinstance(given.get(kind, given), dict):
        raise ModelError(f"the model's rotary settings cannot be {given!r:.60}")
    if kind != "full_attention" and kind not in given:
        return {"rope_theta": config.settings.get("rope_local_base_freq")}
    return {**config.settings, **given.get(kind, given)}


def tables(config: Config, rule: Rule) -> tuple[Array, Array]:
    """The cosines and the sines, as [context, pairs]."""
    share = positive(rule, "partial_rotary_factor", 1)
    turned = positive(rule, "rotary_dim", int(config.head * share))
    if turned % 2 or turned > config.head:
        raise ModelError(f"{turned} rotary channels do not suit heads of {config.head}")
    speeds = positive(rule, "rope_theta", 10000) ** -(np.arange(0, turned, 2) / turned)
    kind = str(rule.get("rope_type") or rule.get("type") or "default")
    if kind not in _SCALINGS:
        raise UnsupportedError(
            f"the rotary scaling {kind!r} does not run; those that do are {', '.join(_SCALINGS)}"
        )
    speeds, gain = _SCALINGS[kind](speeds, rule, config)
    if "divisors" in rule:  # how a GGUF file holds Llama 3's scaling
        speeds = _divided(speeds, rule["divisors"])
    gain *= positive(rule, "gain", 1)
    angles = np.outer(np.arange(config.context), speeds)
    return (np.cos(angles) * gain).astype(np.float32), (np.sin(angles) * gain).astype(np.float32)


def _divided(speeds: Array, given: Any) -> Array:
    try:
        divisors = np.array(given, np.float64).reshape(speeds.shape)
        if (divisors > 0).all():
            return speeds / divisors
    except (TypeError, ValueError):
        pass
    raise ModelError(f"the model's rotary factors must be {speeds.size} positive numbers")


def _blend(speeds: Array, factor: float, slowed: Array) -> Array:
    share = np.clip(slowed, 0, 1)
    blended: Array = speeds * (1 - share + share / factor)
    return blended


def _llama3(speeds: Array, rule: Rule, config: Config) -> tuple[Array, float]:
    turns = speeds * positive(rule, _TRAINED) / math.tau
    few, many = positive(rule, "low_freq_factor"), positive(rule, "high_freq_factor")
    return _blend(speeds, positive(rule, "factor"), (many - turns) / max(many - few, 1e-9)), 1


def _yarn(speeds: Array, rule: Rule, config: Config) -> tuple[Array, float]:
    factor, trained = positive(rule, "factor"), positive(rule, _TRAINED, config.trained_context)
    if rule.get("mscale_all_dim") or rule.get("truncate") is False:
        raise UnsupportedError("YaRN does not run with mscale_all_dim, nor without truncate")

    def pair_that_turns(times: float) -> float:
        base = positive(rule, "rope_theta", 10000)
        return speeds.size * math.log(trained / (times * math.tau), base)

    first = max(math.floor(pair_that_turns(positive(rule, "beta_fast", 32))), 0)
    last = min(math.ceil(pair_that_turns(positive(rule, "beta_slow", 1))), 2 * speeds.size - 1)
    slowed = (np.arange(speeds.size) - first) / max(last - first, 1e-3)
    gain = positive(rule, "attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return _blend(speeds, factor, slowed), gain


def _longrope(speeds: Array, rule: Rule, config: Config) -> tuple[Array, float]:
    """The context chooses the factors, and not the text so far, since keys stay in the cache."""
    trained = max(positive(rule, _TRAINED), 2)
    factor = max(positive(rule, "factor", config.trained_context / trained), 1)
    gain = positive(rule, "attention_factor", math.sqrt(1 + math.log(factor, trained)))
    chosen = "long_factor" if config.context > trained else "short_factor"
    return _divided(speeds, rule.get(chosen)), gain


_SCALINGS: dict[str, Callable[[Array, Rule, Config], tuple[Array, float]]] = {
    "default": lambda speeds, rule, config: (speeds, 1),
    "linear": lambda speeds, rule, config: (speeds / positive(rule, "factor"), 1),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
