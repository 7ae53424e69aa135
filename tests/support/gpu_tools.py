"""Runs small models on a GPU back end, and compares them with onnxruntime's CPU."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import texelrt

# Every way to store and run. The `config` fixture gives each in turn.
CONFIGS = {
    "vulkan": {"backend": "vulkan"},
    **{
        f"texture-{dim}": {"backend": "vulkan", "storage": "texture", "packed_dim": dim}
        for dim in ("width", "height", "channels")
    },
    "webgpu": {"backend": "webgpu"},
    "gl": {"backend": "gl"},
    "gl-unpacked": {"backend": "gl", "pack": False},
}


def floats(*shape, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return rng.standard_normal(shape).astype(np.float32)


def model_of(nodes, feeds, outputs=("y",), constants=None, opset=21, shapes=None):
    """A model whose inputs have the feeds' types, and their shapes unless `shapes` gives others."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), (shapes or {}).get(name, x.shape)
        )
        for name, x in feeds.items()
    ]
    weights = [numpy_helper.from_array(np.asarray(x), n) for n, x in (constants or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "test", inputs, results, weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def reference(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def expected(model, feeds):
    return reference(model).run(None, feeds)


def assert_close(got, want, rtol=1e-4, atol=1e-5):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want)
    else:
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)


def relative_error(got, want):
    want = np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def open_session(model, **options):
    return texelrt.InferenceSession(model, **{"backend": "vulkan", "strict": True, **options})


def check(model, feeds, want=None, **options):
    """Compares one run with `want`, or else with onnxruntime. Gives the session's stats."""
    with open_session(model, **options) as session:
        results = session.run(None, feeds)
        for got, value in zip(results, want or expected(model, feeds), strict=True):
            assert_close(got, np.asarray(value))
        return session.stats


def check_op(config, op_type, *inputs, want=None, fixed=(), outputs=1, opset=21, **attributes):
    """One node. The inputs at the positions `fixed` are constants, and None is an omitted one."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    values = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    constants = {names[at]: values.pop(names[at]) for at in fixed}
    results = [f"y{at}" for at in range(outputs)]
    node = helper.make_node(op_type, names, results, **attributes)
    return check(model_of([node], values, results, constants, opset), values, want, **config)


def shaders_run(session, feeds):
    """The result, and the keys of the shaders that gave it."""
    keys, load = [], session._context.engine.load

    def noting(plan):
        keys.extend(step.shader.key for step in plan.steps)
        return load(plan)

    session._context.engine.load = noting
    with session:
        return session.run(None, feeds)[0], keys
