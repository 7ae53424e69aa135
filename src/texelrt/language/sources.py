"""Finds a model's files, on disk or on the hub."""

from __future__ import annotations

import os
from pathlib import Path

from texelrt.errors import ModelError
from texelrt.graph.files import HUB, download
from texelrt.language import families
from texelrt.language.checkpoint import Checkpoint
from texelrt.language.folder import SMALL_FILES, read_folder, read_settings, weight_files
from texelrt.language.gguf import read_gguf


def read(source: str | os.PathLike[str]) -> Checkpoint:
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a language model is a path or an hf:// address, not {source!r:.40}")
    if isinstance(source, str) and source.startswith(HUB):
        if source.lower().endswith(".gguf"):
            return read_gguf(source, download)
        return read_folder(_download_folder(source.rstrip("/")))
    path = Path(source).expanduser()
    if not path.exists():
        hint = f"; for a model on the hub, write {HUB}{source}" if len(path.parts) == 2 else ""
        raise ModelError(f"there is no file or folder {str(source)!r}{hint}")
    if path.suffix == ".safetensors":
        path = path.parent
    if not path.is_dir():
        return read_gguf(str(path), Path)
    if not (path / "config.json").exists() and (found := sorted(path.glob("*.gguf"))):
        raise ModelError(f"name one of the folder's GGUF files, such as {str(found[0])!r}")
    return read_folder(path)


def _download_folder(address: str) -> Path:
    """The weights come last, and only if the family is one that runs."""
    if address.removeprefix(HUB).count("/") < 1:
        raise ModelError(f"{address!r} names no model; write {HUB}owner/repo[/file.gguf]")
    try:
        folder = download(f"{address}/config.json").parent
    except ModelError as error:
        raise ModelError(f"{error}; for a GGUF file, write {address}/FILE.gguf") from None
    families.find(read_settings(folder).get("model_type"))
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):  # type: ignore[misc]
        """These files are small, and a bar would show even when all of them are cached."""

        def __init__(self, *given: object, **options: object) -> None:
            super().__init__(*given, **options | {"disable": True})

    owner, name, *inside = address.removeprefix(HUB).split("/")
    repository, _, revision = name.partition("@")
    patterns = ["/".join([*inside, file]) for file in SMALL_FILES]
    try:
        snapshot_download(
            f"{owner}/{repository}",
            revision=revision or None,
            allow_patterns=patterns,
            tqdm_class=NoBar,
        )
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        raise ModelError(f"cannot download {address!r}: {' '.join(str(error).split())}") from error
    for file in weight_files(folder):
        download(f"{address}/{file}")
    return folder
