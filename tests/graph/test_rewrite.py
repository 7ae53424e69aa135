import numpy as np
import pytest
from support.graph_tools import as_model, assert_same, normal, parse, run

from texelrt.graph.load import load_model
from texelrt.graph.rewrite import rewrite

STATISTICS = dict(zip("gsmv", [*normal(3, 4), normal(4) ** 2 + 0.1], strict=True))
NORM = "BatchNormalization <epsilon = 0.01> (t, g, s, m, v)"
WEIGHTS = {"p": normal(6, 3), "q": normal(6, 4), "r": normal(6, 5)}
BIASES = {"a": normal(3), "b": normal(4), "c": normal(5)}


def rewritten(text, feeds, opset=17, **constants):
    """The rewritten graph, once it is seen to give the old answers and to spare the old graph."""
    model = parse(text, opset, **constants)
    graph = load_model(model).graph
    before = as_model(graph, opset)
    result = rewrite(graph)
    assert as_model(graph, opset) == before
    assert_same(run(as_model(result, opset), **feeds), run(model, **feeds))
    return result


def ops(graph):
    return " ".join(node.op_type for node in graph.nodes)


@pytest.mark.parametrize(
    "body, left",
    [
        ("a = Identity (x) b = Neg (a) c = Identity (b) y = Identity (c) z = Abs (c)", "Neg Abs"),
        ("a = Neg (x) y = Identity (a) z = Identity (a)", "Neg Identity"),
        ("y = Identity (x) z = Identity (y) d = Add (x, w) e = Neg (d)", "Identity Identity"),
    ],
)
def test_identities_and_dead_nodes_go(body, left):
    text = f"g (float[2] x) => (float[] y, float[] z) {{ {body} }}"
    graph = rewritten(text, {"x": normal(2)}, w=normal(2))
    assert ops(graph) == left and not graph.constants


@pytest.mark.parametrize("opset", [11, 18])
def test_subgraphs_are_rewritten_and_keep_what_they_capture(opset):
    text = """g (bool c, float[2, 6] x) => (float[] y) {
        n = Neg (x)  i = Identity (n)  dead = Exp (x)
        y = If (c) <else_branch = e () => (float[] s) { u = Abs (dead)  s = Identity (i) },
            then_branch = t () => (float[] r)
                <float[6, 1] p = {1, 2, 3, 4, 5, 6}, float[6, 1] q = {0, 1, 0, 2, 0, 3}>
                { a = MatMul (i, p)  b = MatMul (i, q)  r = Sub (a, b) }> }"""
    for condition in (True, False):
        graph = rewritten(text, {"c": np.array(condition), "x": normal(2, 6)}, opset)
    assert ops(graph) == "Neg If" and graph.nodes[1].captures == ["i"]
    assert ops(graph.nodes[1].attributes["then_branch"]) == "MatMul Split Sub"


@pytest.mark.parametrize(
    "call, x, w, b",
    [
        ("Conv (x, w)", (2, 3, 5, 5), (4, 3, 3, 3), ()),
        ("Conv <group = 2> (x, w, b)", (2, 4, 5), (4, 2, 3), (4,)),
        ("Gemm (x, w)", (2, 4), (4, 4), ()),
        ("Gemm <transB = 1, alpha = 2.0, beta = 0.5> (x, w, b)", (2, 4), (4, 4), (4,)),
        ("Gemm <transA = 1> (x, w, b)", (3, 2), (3, 4), (2, 1)),
    ],
)
def test_batch_norm_folds(call, x, w, b):
    text = f"g (float[] x) => (float[] y) {{ t = {call}  y = {NORM} }}"
    graph = rewritten(text, {"x": normal(*x)}, w=normal(*w), b=normal(*b), **STATISTICS)
    assert ops(graph) == call[:4] and len(graph.constants) == 2


@pytest.mark.parametrize(
    "inputs, more, feeds",
    [
        ("", "z = Neg (t)", {}),
        ("", "z = Neg (w)", {}),
        (", float[4, 4] w", "z = Neg (x)", {"w": normal(4, 4) + 1}),
        (", float[4] m", "z = Neg (x)", {"m": normal(4) + 1}),
    ],
)
def test_batch_norm_stays_if_a_value_is_shared_or_can_be_fed(inputs, more, feeds):
    text = (
        f"g (float[] x{inputs}) => (float[] y, float[] z) {{ t = Gemm (x, w) y = {NORM} {more} }}"
    )
    graph = rewritten(text, {"x": normal(2, 4), **feeds}, w=normal(4, 4), **STATISTICS)
    assert ops(graph) == "Gemm BatchNormalization Neg"


def test_batch_norm_stays_in_training_and_where_f16_would_overflow():
    training = NORM.replace("<", "<training_mode = 1, ")
    text = f"g (float[] x) => (float[] y) {{ t = Gemm (x, w)  y, i, j = {training} }}"
    assert len(rewritten(text, {"x": normal(3, 4)}, w=normal(4, 4), **STATISTICS).nodes) == 2
    text = f"g (float16[] x) => (float16[] y) {{ t = Gemm (x, w)  y = {NORM} }}"
    statistics = dict.fromkeys("gsmv", np.full(4, 100, np.float16))
    model = parse(text, w=np.full((4, 4), 60000, np.float16), **statistics)
    assert len(rewrite(load_model(model).graph).nodes) == 2


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize(
    "body, left",
    [
        ("u = MatMul (x, p)  v = MatMul (x, q)  w = MatMul (x, r)", "MatMul Split"),
        (
            "i = MatMul (x, p) u = Add (a, i) j = MatMul (x, q) v = Add (j, b) w = Gemm (x, r, c)",
            "MatMul Add Split",
        ),
        (
            "u = Gemm <transB = 1> (x, t, a)  v = MatMul (x, q)  w = Neg (u)",
            "MatMul Add Split Neg",
        ),
        ("u = MatMul (x, p)  v = Add (u, a)  w = MatMul (x, q)", "MatMul Split Add"),
        (
            "i = MatMul (x, p)  u = Add (i, wide)  v = MatMul (x, q)  w = Neg (v)",
            "MatMul Split Add Neg",
        ),
        ("u = MatMul (x, p)  v = MatMul (x, q)  w = Neg (q)", "MatMul MatMul Neg"),
        (
            "u = Gemm <alpha = 2.0> (x, p)  v = Gemm <beta = 2.0> (x, q, b)  w = Gemm (x, r)",
            "Gemm Gemm Gemm",
        ),
    ],
)
def test_products_of_one_input_merge(body, left, opset):
    text = f"g (float[] x) => (float[] u, float[] v, float[] w) {{ {body} }}"
    more = {"t": normal(3, 6), "wide": normal(1, 1, 3)}
    assert ops(rewritten(text, {"x": normal(2, 6)}, opset, **WEIGHTS, **BIASES, **more)) == left


def test_a_mask_is_searched_once():
    text = """g (float[4] x) => (int64[] y, int64[] z) {
        a = NonZero (x) b = NonZero (x) y = Add (a, b) z = NonZero (x) }"""
    assert ops(rewritten(text, {"x": np.float32([1, 0, 2, 0])})) == "NonZero Add"
