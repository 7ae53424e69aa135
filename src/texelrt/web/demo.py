"""The page that searches by meaning, on top of an export of MiniLM."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from texelrt.web.export import asset

PAGE = "search.html"
DIMS = {"batch_size": (1, 8), "sequence_length": (2, 128)}


def add_search_page(folder: Path, tokenizer: Path, query: str, sentences: Sequence[str]) -> None:
    ids = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    start = {"query": query, "sentences": sentences, "vocabulary": sorted(ids, key=ids.get)}
    (folder / "search.json").write_text(json.dumps(start), "utf-8")
    for name in (PAGE, "search.js", "wordpiece.js"):
        (folder / name).write_text(asset("pages", name), "utf-8")
