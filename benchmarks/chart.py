"""Draws the f16 times that `python -m benchmarks --json FILE` saved, as an SVG file."""

import argparse
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.compare import Result, best_settings, read_results
from benchmarks.workloads import WORKLOADS

BARS = {
    "texelrt": ("texelrt, Vulkan", "#0072b2"),
    "torch-compile": ("torch.compile, CUDA graph", "#555555"),
    "torch-graph": ("PyTorch, CUDA graph", "#8a8a8a"),
    "torch-eager": ("PyTorch, CUDA eager", "#bdbdbd"),
    "ncnn": ("ncnn, Vulkan", "#f0c36b"),
    "ort-webgpu": ("ONNX Runtime, WebGPU", "#e69f00"),
}
PANEL_WIDTH, PANEL_HEIGHT, LABEL_WIDTH, LONGEST_BAR, ROW = 430, 150, 165, 205, 19


def panel(workload: str, times: dict[str, float], left: int, top: int) -> list[str]:
    """Each workload has a scale of its own."""
    parts = [f'<text x="{left}" y="{top}" font-weight="bold">{escape(workload)}</text>']
    for row, (runner, ms) in enumerate(times.items()):
        (label, colour), y = BARS[runner], top + ROW * (row + 1)
        x, width = left + LABEL_WIDTH, LONGEST_BAR * ms / max(times.values())
        parts += [
            f'<text x="{left}" y="{y}">{label}</text>',
            f'<rect x="{x}" y="{y - 11}" width="{width:.1f}" height="13" fill="{colour}"/>',
            f'<text x="{x + width + 5:.1f}" y="{y}">{ms:.2f}</text>',
        ]
    return parts


def chart(results: list[Result]) -> str:
    best = best_settings([result for result in results if result.ms])
    workloads = [name for name in WORKLOADS if ("texelrt", name, "f16") in best]
    parts = ['<text x="15" y="24" font-size="14">Milliseconds for a warm run in f16</text>']
    for at, workload in enumerate(workloads):
        cells = {runner: best.get((runner, workload, "f16")) for runner in BARS}
        times = {runner: cell.ms for runner, cell in cells.items() if cell and cell.ms}
        parts += panel(workload, times, 15 + at % 2 * PANEL_WIDTH, 56 + at // 2 * PANEL_HEIGHT)
    size = f'width="{2 * PANEL_WIDTH}" height="{40 + (len(workloads) + 1) // 2 * PANEL_HEIGHT}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    args.picture.write_text(chart(read_results(args.results)), encoding="utf-8")


if __name__ == "__main__":
    main()
