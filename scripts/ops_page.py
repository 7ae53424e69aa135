"""Writes the tables at the end of docs/models.md, from the op table and the node tests' lists."""

import collections
import sys
from pathlib import Path

from onnx import defs

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]

from support import node_suite  # noqa: E402

import texelrt.ops  # noqa: E402, F401  (fills the table)
from texelrt.graph.model import Node  # noqa: E402
from texelrt.ops.table import OPS, PRIVATE  # noqa: E402
from texelrt.runtime.outline import is_control  # noqa: E402

PAGE = ROOT / "docs" / "models.md"
MARK = "<!-- `python scripts/ops_page.py` writes the rest of this page. -->\n"


def _place(domain, name, schema):
    is_runtime = name == "Constant" or is_control(Node(name, [], [], domain=domain))
    if is_runtime or (domain, name) in OPS:
        return "GPU"
    has_body = schema.has_function or schema.has_context_dependent_function
    return "As the ops of its ONNX function body" if has_body else "Host, if at all"


def _op_rows():
    schemas = {(schema.domain, schema.name): schema for schema in defs.get_all_schemas()}
    groups = collections.defaultdict(list)
    for domain, name in sorted(
        {*schemas, *(key for key in OPS if key[0] not in ("texelrt", PRIVATE))}
    ):
        groups[domain or "ai.onnx", _place(domain, name, schemas.get((domain, name)))].append(name)
    return [f"| {d} | {place} | {', '.join(ops)} |" for (d, place), ops in sorted(groups.items())]


def _test_rows():
    total = len(node_suite.cases())
    counts = [collections.Counter(node_suite.listed(strict).values()) for strict in (True, False)]
    kinds = [collections.Counter(text.partition(":")[0] for text in c.elements()) for c in counts]
    rows = [("pass", *(total - kind.total() for kind in kinds))]
    rows += [(status, *(kind[status] for kind in kinds)) for status in sorted(kinds[0] | kinds[1])]
    return [f"| {status} | {strict:,} | {lenient:,} |" for status, strict, lenient in rows]


def page():
    lines = [
        "",
        "| Outcome | With `strict` | Without |",
        "|---|---|---|",
        *_test_rows(),
        "",
        "## Every op",
        "",
        "| Domain | Where it runs | Ops |",
        "|---|---|---|",
        *_op_rows(),
    ]
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
