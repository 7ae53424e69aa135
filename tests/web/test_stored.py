"""`format-1/` is an export as it was first written, without its player and pages.

A site may update its copy of the player and keep its models. So a player that claims version 1 must
run this folder, and a change that breaks it needs a new version. Do not export it again.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.gpu_tools import assert_close, expected
from support.graph_tools import parse

from benchmarks.browser import PageError
from texelrt.web import export

MODEL = parse(
    """g (int64[n] at) => (float[n, 3] y) {
        rows = Gather (table, at)
        scaled = Mul (rows, scale)
        y = Softmax (scaled)
    }""",
    table=np.float32(np.arange(15).reshape(5, 3) % 4),
    scale=np.float32([0.5, -1, 2]),
)


def test_the_player_runs_a_folder_of_format_1(site, backend):
    folder = shutil.copytree(Path(__file__).with_name("format-1"), site.root / f"stored-{backend}")
    (folder / "texelrt.js").write_text(export.player())
    site.load(folder, backend)
    for at in ([4], [0, 3, -1, 2]):
        feeds = {"at": np.array(at)}
        assert_close(site.run(feeds)["y"], expected(MODEL, feeds)[0])
    with pytest.raises(PageError, match="out of range.*Gather"):
        site.run({"at": np.array([5])})
