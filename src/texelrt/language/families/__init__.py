"""The families of models. To add one, copy the nearest file, and name its class in `FAMILIES`."""

from __future__ import annotations

from texelrt.errors import UnsupportedError
from texelrt.language.families.gemma3 import Gemma3
from texelrt.language.families.llama import Llama
from texelrt.language.families.network import Network
from texelrt.language.families.phi3 import Phi3
from texelrt.language.families.qwen2 import Qwen2
from texelrt.language.families.qwen3 import Qwen3

# By GGUF's general.architecture, or transformers' model_type.
FAMILIES: dict[str, type[Network]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "phi3": Phi3,
}


def find(name: object) -> type[Network]:
    if not isinstance(name, str) or name not in FAMILIES:
        raise UnsupportedError(
            f"the family {name!r} does not run; those that do are {', '.join(FAMILIES)}"
        )
    return FAMILIES[name]
