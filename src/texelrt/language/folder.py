"""Reads a folder as transformers saves it.

The `safetensors` package would copy each weight, and has no bfloat16 for NumPy.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from texelrt.errors import ModelError, UnsupportedError
from texelrt.language.checkpoint import FLOATS, Checkpoint, Weight, mapped, view
from texelrt.language.hub_tokenizer import HubTokenizer
from texelrt.language.tokenizer import Tokenizer

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
SMALL_FILES = (
    INDEX,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit


def read_folder(folder: Path) -> Checkpoint:
    settings, weights = read_settings(folder), dict[str, Weight]()
    for name in weight_files(folder):
        weights |= _weights(folder / name)
    return Checkpoint(False, settings, weights, lambda: _tokenizer(folder, settings))


def read_settings(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise ModelError(
            f"{str(folder)!r} has no config.json; give a folder of safetensors, or a .gguf file"
        )
    settings = _json(folder / "config.json")
    if "quantization_config" in settings:
        raise UnsupportedError("quantized safetensors cannot be read; use the model's GGUF file")
    # A model that also sees pictures keeps its language model's settings apart.
    text = settings.get("text_config")
    return settings | text if isinstance(text, dict) else settings


def weight_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return [SINGLE]
    places = _json(folder / INDEX).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(name != Path(name).name for name in names):
        raise ModelError(f"{str(folder / INDEX)!r} must list files of its own folder, not {names}")
    return names


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from None


def _object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{what} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{what} is not a JSON object")
    return value


def _json(path: Path) -> dict[str, Any]:
    """A missing file says nothing."""
    return _object(_text(path), repr(str(path))) if path.exists() else {}


def _weights(path: Path) -> dict[str, Weight]:
    file = mapped(path)
    start = 8 + int.from_bytes(file[:8], "little")
    if start > min(len(file), _MOST_HEADER_BYTES):
        raise ModelError(
            f"{str(path)!r} is cut off, or is not safetensors: it has {len(file):,} bytes, and "
            f"promises a header of {start:,}"
        )
    header, weights = _object(file[8:start], f"the header of {str(path)!r}"), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        try:
            kind, shape = str(entry["dtype"]), tuple(map(int, entry["shape"]))
            first, last = map(int, entry["data_offsets"])
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ModelError(f"{str(path)!r} describes {name!r} wrongly") from None
        if kind not in FLOATS:
            raise UnsupportedError(
                f"the weight {name!r} has the type {kind}; those that run are {', '.join(FLOATS)}"
            )
        data = view(file, path, name, start + max(first, 0), shape, FLOATS[kind])
        if first < 0 or data.nbytes != last - first:
            raise ModelError(
                f"{str(path)!r} is damaged: {name!r} needs {data.nbytes:,} bytes, and has those "
                f"from {first:,} to {last:,}"
            )
        weights[name] = Weight(kind, shape, data)
    return weights


def _tokenizer(folder: Path, settings: dict[str, Any]) -> Tokenizer | None:
    if not (folder / "tokenizer.json").exists():
        return None
    config = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    config = _json(folder / "chat_template.json") | config
    if (folder / "chat_template.jinja").exists():
        config["chat_template"] = _text(folder / "chat_template.jinja")
    ends = (
        each.get("eos_token_id") for each in (settings, _json(folder / "generation_config.json"))
    )
    stops = [end for each in ends for end in (each if isinstance(each, list) else [each])]
    return HubTokenizer(_text(folder / "tokenizer.json"), config, stops)
