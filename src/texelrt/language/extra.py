"""The packages of the extra `chat`. A model that takes only ids needs none of them."""

from importlib import import_module
from typing import Any

from texelrt.errors import UnsupportedError


def needs(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UnsupportedError(
            "text needs the extra 'chat': pip install huggingface_hub jinja2 tokenizers~=0.21"
        ) from None
