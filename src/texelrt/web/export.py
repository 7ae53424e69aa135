"""`texelrt.export_web`"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path

import texelrt
from texelrt import flags as flag_table
from texelrt.backends.base import Options
from texelrt.errors import OptionError
from texelrt.graph.load import Source, load_model
from texelrt.graph.rewrite import rewrite
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.fragment import FragmentTarget
from texelrt.kernels.grids import Edges
from texelrt.kernels.kernel import Capabilities, Target
from texelrt.runtime.session import is_half
from texelrt.shader import glsl, wgsl
from texelrt.web.folder import MANIFEST, MARK, replacing
from texelrt.web.planning import Planner
from texelrt.web.ranges import Ranges, Span
from texelrt.web.writing import Json, PlanWriter

VERSION = 2  # of the format. It is the last of the player's `VERSIONS`.
BACKENDS = ("webgpu", "webgl")
_WEBGL_EDGE = 2048  # of a texture: all that WebGL 2 promises
# A visitor waits for each shader to compile, and a laptop's GPU takes only about a millisecond over
# a product of `direct_work`.
WEBGPU = Capabilities(
    invocations=256, shared_bytes=16384, bindings=8, binding_bytes=2**27, direct_work=2**28
)
_PLAYER = ("errors", "sizes", "arrays", "files", "webgpu", "webgl", "texelrt")
_PAGE = ("index.html", "page.css", "page.js", "display.js", "values.js")


def export_web(
    model: Source,
    folder: str | os.PathLike[str],
    dims: Mapping[str, Span] | None = None,
    precision: str = "f32",
    backends: Sequence[str] = BACKENDS,
    progress: Callable[[str, float], object] | None = None,
    **flags: object,
) -> None:
    """Writes a folder that runs `model` in a browser, from any static host. It needs no GPU.

    `dims` gives each size that the model leaves open a number, a pair `(low, high)` with both ends
    included, or a `range`. `progress` gets a back end and the share of the shapes planned for it.
    """
    options = Options(flag_table.resolve(**flags), is_half(precision))
    targets = {name: _target(name, options.flags) for name in _chosen(backends)}
    with replacing(Path(folder)) as staging:
        loaded = load_model(model)
        graph = loaded.graph = rewrite(loaded.graph)
        ranges = Ranges(graph.inputs, {} if dims is None else dims)
        planner, written = Planner(graph, loaded.opsets, ranges, options), {}
        for name, target in targets.items():
            source = wgsl.write if name == "webgpu" else glsl.fragment_source
            writer = PlanWriter(staging, list(planner.types), source)
            for plan in planner.cover(target, partial(progress or (lambda *_: None), name)):
                writer.add(plan)
                for step in plan.flat.steps:
                    options.listing.add(step.shader, source)
            written[name] = writer.finish() | _needs(target)
        manifest = {
            "format": MARK,
            "version": VERSION,
            "texelrt": texelrt.__version__,
            "name": _title(model, loaded.header.graph.name),
            "precision": precision,
            "sizes": [_size(*each) for each in ranges.open.items()],
            "inputs": [
                {"name": name, "type": dtype.name, "shape": ranges.shapes[name]}
                for name, dtype in planner.types.items()
            ],
            "outputs": [
                {"name": name, "type": dtype.name, "shape": shape}
                for name, (dtype, shape) in planner.outputs().items()
            ],
            "backends": written,
        }
        (staging / MANIFEST).write_text(json.dumps(manifest), "utf-8")
        _write_player(staging)


def _chosen(backends: Sequence[str]) -> Sequence[str]:
    names = [backends] if isinstance(backends, str) else list(backends)
    for name in names or [""]:
        if name not in BACKENDS:
            cure = flag_table.suggest(str(name), BACKENDS)
            raise OptionError(f"a browser has no back end {name!r}; {cure}")
    return names


def _target(backend: str, flags: flag_table.Flags) -> Target:
    """What each specification promises, and no optional feature."""
    if backend == "webgpu":
        return ComputeTarget(WEBGPU.without(flags.disable), not flags.shape_uniforms)
    longest = flags.max_texture_size or _WEBGL_EDGE
    least = Capabilities(bindings=17, binding_bytes=2**29, binding_elements=longest**2)
    edges = Edges(longest, flags.max_size_for_narrow_texture or longest // 2)
    return FragmentTarget(least.without(flags.disable), flags.pack, edges, four_targets=True)


def _needs(target: Target) -> Json:
    return {"longestEdge": target.edges.longest} if isinstance(target, FragmentTarget) else {}


def _title(model: Source, graph_name: str) -> str:
    """No path of this machine may get into a folder that is published."""
    if isinstance(model, str) and model.startswith("hf://"):
        return model.removeprefix("hf://")
    return Path(model).name if isinstance(model, str | os.PathLike) else graph_name


def _size(name: str, span: range) -> Json:
    return {"name": name, "low": span[0], "high": span[-1], "step": span.step}


def asset(*path: str) -> str:
    return files("texelrt.web").joinpath(*path).read_text("utf-8")


def player() -> str:
    """The player's modules as one. Each imports only from those before it, a line at a time."""
    modules = (asset("player", f"{name}.js") for name in _PLAYER)
    *parts, last = (re.sub(r"(?m)^.*import .* from .*\n", "", module) for module in modules)
    return "\n".join([*(re.sub(r"(?m)^export ", "", part) for part in parts), last])


def _write_player(folder: Path) -> None:
    (folder / "texelrt.js").write_text(player(), "utf-8")
    (folder / "texelrt.d.ts").write_text(asset("pages", "texelrt.d.ts"), "utf-8")
    for name in _PAGE:
        (folder / name).write_text(asset("pages", name), "utf-8")
