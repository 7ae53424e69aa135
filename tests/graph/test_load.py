import random
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.graph_tools import as_model, assert_same, normal, parse, run

from texelrt import ModelError, UnsupportedError, limits
from texelrt.graph.load import load_model
from texelrt.graph.rewrite import rewrite

WEIGHT = normal(40, 50)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n"
BRANCHES = """g (bool c, float[2] x) => (float[2] y) {
    y = If (c) <then_branch = t () => (float[2] r) { r = Add (a, x) },
                else_branch = e () => (float[2] s) {
        s = If (c) <then_branch = u () => (float[2] p) { p = Neg (b) },
                    else_branch = v () => (float[2] q) { q = Abs (b) }> }>
    b = Exp (a)
    a = Relu (x)
}"""


def product(weight=WEIGHT):
    return parse("g (float[n, 40] x) => (float[n, 50] y) { y = MatMul (x, w) }", w=weight)


def unary(body, opset=17, functions=""):
    return parse(f"g (float[2] x) => (float[2] y) {{ {body} }} {functions}", opset)


def function(name, body, attributes=""):
    header = '<domain: "my", opset_import: ["": 17, "my": 1]>'
    return f"{header} {name} {attributes} (a) => (b) {{ {body} }}\n"


def save_external(folder, location="w.bin"):
    """Writes folder/m.onnx, which looks for its weight at `location`, and folder/w.bin."""
    folder.mkdir(exist_ok=True)
    (folder / "w.bin").write_bytes(bytes(8) + WEIGHT.tobytes())
    model = product()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset=8)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    proto, path = product(), tmp_path / "modèle 1.onnx"
    helper.set_model_props(proto, {"labels": "a,b"})
    data = proto.SerializeToString()
    path.write_bytes(data)
    for source in (path, str(path), data, bytearray(data), proto):
        model = load_model(source)
        weight = model.graph.constants["w"]
        np.testing.assert_array_equal(weight, WEIGHT, strict=True)
        assert weight.flags.aligned and not weight.flags.writeable
        assert model.graph.inputs[0].shape == ("n", 40)
        assert model.graph.inputs[0].type == "tensor(float)"
        assert model.header.metadata_props[0].value == "a,b"
    assert proto.SerializeToString() == data


def test_weights_are_held_once_and_outlive_their_file(tmp_path):
    weight, path = normal(1000, 1000), tmp_path / "m.onnx"
    onnx.save(product(weight), path)
    tracemalloc.start()
    model = load_model(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * weight.nbytes
    path.write_bytes(b"")
    np.testing.assert_array_equal(model.graph.constants["w"], weight)


@pytest.mark.parametrize("count", [3, 9001])
@pytest.mark.parametrize(
    "dtype",
    [bool, np.int8, np.float16, np.complex64]
    + [
        getattr(ml_dtypes, n)
        for n in ["bfloat16", "int4", "uint2", "float8_e4m3fn", "float4_e2m1fn"]
    ],
)
def test_element_types(dtype, count):
    weight = (np.arange(count) % 3).astype(dtype)
    loaded = load_model(product(weight).SerializeToString()).graph.constants["w"]
    assert loaded.dtype == dtype and loaded.tobytes() == weight.tobytes()


def test_constant_nodes_become_constants():
    graph = load_model(
        unary("""y = Constant <value_floats = [1.0, 2.0]> ()  i = Constant <value_int = 3> ()
                 s = Constant <value_string = "é"> ()""")
    ).graph
    assert graph.nodes == []
    found = {name: (value.dtype, value.tolist()) for name, value in graph.constants.items()}
    assert found == {"y": (np.float32, [1, 2]), "i": (np.int64, 3), "s": (object, "é")}


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]], [1, 6], [-1, 2], [1]])
def test_sparse_initializers(indices):
    model = unary("y = Identity (s)")
    values = numpy_helper.from_array(np.float32([7, 8]), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    if indices in ([1, 5], [[0, 1], [1, 2]]):
        assert load_model(model).graph.constants["s"].tolist() == [[0, 7, 0], [0, 0, 8]]
    else:
        with pytest.raises(ModelError, match="indices of the sparse tensor 's'"):
            load_model(model)


def test_unknown_sizes_have_no_name():
    model = unary("y = Relu (x)")
    shape = [-1, "?", None, "n", 0]
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    assert load_model(model).graph.inputs[0].shape == (None, None, None, "n", 0)


@pytest.mark.parametrize("ir_version, optional", [(3, []), (4, ["w"])])
def test_an_input_with_an_initializer_is_optional(ir_version, optional):
    model = product()
    model.ir_version = ir_version
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [40, 50]))
    graph = load_model(model).graph
    assert [port.name for port in graph.inputs] == ["x"]
    assert [port.name for port in graph.optional_inputs] == optional


def test_nodes_are_sorted_after_what_their_subgraphs_capture():
    graph = load_model(parse(BRANCHES)).graph
    assert [node.op_type for node in graph.nodes] == ["Relu", "Exp", "If"]
    assert sorted(graph.nodes[-1].captures) == ["a", "b", "c", "x"]


def test_functions_are_inlined_with_their_attributes():
    functions = function("Leak", "b = LeakyRelu <alpha: float = @k> (a)", "<k: float = 0.5>")
    functions += function("Twice", "t = my.Leak <k: float = @j> (a)  b = my.Leak (t)", "<j>")
    graph = load_model(unary("t = my.Twice <j = 0.25> (x)  y = my.Twice (t)", 17, functions)).graph
    assert {node.domain for node in graph.nodes} == {""}
    assert_same(run(as_model(graph), x=np.float32([-32, 3])), [np.float32([-1, 3])])


def test_old_opsets_load_where_the_op_is_unchanged_and_unknown_ops_are_kept():
    assert load_model(unary("y = Not (x)", opset=1)).graph.nodes[0].opset == 1
    assert load_model(unary("y = my.Odd <a = 1> (x)")).graph.nodes[0].attributes == {"a": 1}


def test_external_data_is_found_through_the_links_of_a_hub_cache(tmp_path):
    save_external(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name in ("m.onnx", "w.bin"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    np.testing.assert_array_equal(load_model(snapshot / "m.onnx").graph.constants["w"], WEIGHT)


def test_a_hub_address_fetches_external_data_too(tmp_path, monkeypatch):
    save_external(tmp_path / "onnx")
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    np.testing.assert_array_equal(
        load_model("hf://a/b@v1/onnx/m.onnx").graph.constants["w"], WEIGHT
    )
    assert asked == [("a/b", "onnx/m.onnx", "v1"), ("a/b", "onnx/w.bin", "v1")]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UnsupportedError, match="pip install"):
        load_model("hf://a/b/m.onnx")


@pytest.mark.parametrize("location", ["../other/w.bin", "..\\other\\w.bin", "{other}", "link.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    other = save_external(tmp_path / "other").with_name("w.bin")
    path = save_external(tmp_path / "model", location.format(other=other))
    path.with_name("link.bin").symlink_to(other)
    with pytest.raises(ModelError, match="outside the model's folder"):
        load_model(path)


@pytest.mark.parametrize(
    "content, cause", [(None, "missing"), (b"", "cut off"), (bytes(8000), "cut off"), (LFS, "LFS")]
)
def test_bad_external_data(tmp_path, content, cause):
    path = save_external(tmp_path)
    (tmp_path / "w.bin").unlink()
    if content is not None:
        (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(ModelError, match=f"'w.bin' is .*{cause}"):
        load_model(path)
    with pytest.raises(ModelError, match="give the model's path"):
        load_model(path.read_bytes())


def with_tensor(**fields):
    model = unary("y = Relu (x)")
    model.graph.initializer.add(name="w", **{"data_type": TensorProto.FLOAT, **fields})
    return model


def nested(depth):
    body = "y = Relu (x)"
    for _ in range(depth):
        other = "else_branch = e () => (float y) { y = Neg (x) }"
        body = f"y = If (x) <then_branch = t () => (float y) {{ {body} }}, {other}>"
    return unary(body)


DOUBLING = function("F0", "b = Neg (a)") + "".join(
    function(f"F{i + 1}", f"t = my.F{i} (a)  b = my.F{i} (t)") for i in range(40)
)
BAD = {
    "is empty": b"",
    "not an ONNX model": b"<!DOCTYPE html><html>Not found</html>",
    "cut off": product().SerializeToString()[:5000],
    "git lfs pull": LFS,
    "No such file": "no such model.onnx",
    "cannot read the model": ".",
    "names no file": "hf://owner/repo",
    "not int": 3,
    "cycle": unary("a = Add (x, y)  y = Neg (a)"),
    "Add 'y' reads 'z'": unary("y = Add (x, z)"),
    "If 'y' reads 'z'": parse(BRANCHES.replace("Neg (b)", "Neg (z)")),
    "output 'y'": unary("z = Neg (x)"),
    "'y' is defined twice": unary("y = Neg (x)  y = Abs (x)"),
    "'x' is defined twice": unary("x = Constant <value_int = 1> ()  y = Abs (x)"),
    "opset 999.*newest": unary("y = Neg (x)", opset=999),
    "opset 6.*version_converter": unary("y = Add (x, x)", opset=6),
    "no opset of 'other'": unary("y = other.Neg (x)"),
    "inputs of Add 'y' is 1, but must be 2": unary("y = Add (x)"),
    "outputs of Neg 'y' is 2": unary("y, z = Neg (x)"),
    "required input 'A'": unary("y = Add (, x)"),
    "required attribute 'to'": unary("y = Cast (x)"),
    "'to' of Cast 'y' is STRING, but must be INT": unary('y = Cast <to = "float"> (x)'),
    "did you mean 'alpha'": unary("y = Elu <alhpa = 1.0> (x)"),
    "must have one value": unary("y = Constant ()"),
    "calls itself": unary("y = my.F (x)", 17, function("F", "b = my.F (a)")),
    "500,000 nodes": unary("y = my.F40 (x)", 17, DOUBLING),
    "subgraphs nest": nested(limits.MAX_SUBGRAPH_DEPTH + 1),
    "rank 9": with_tensor(dims=[1] * 9, float_data=[0]),
    "2,147,483,647 elements": with_tensor(dims=[2**16, 2**15]),
    "negative size": with_tensor(dims=[-1], float_data=[0]),
    "holds 3 bytes": with_tensor(dims=[1], raw_data=b"abc"),
    "does not hold": with_tensor(dims=[2**30], float_data=[0]),
    "element type 99": with_tensor(data_type=99),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_model_is_refused_with_its_cause(cause):
    with pytest.raises(ModelError, match=cause):
        load_model(BAD[cause])


def test_a_file_cut_anywhere_is_refused():
    data = parse(BRANCHES, w=WEIGHT).SerializeToString()
    # The last bytes import a domain that nothing uses.
    for length in [*range(400), *range(len(data) - 200, len(data) - 8)]:
        with pytest.raises(ModelError):
            load_model(data[:length])


def test_a_mutated_file_loads_or_is_refused():
    text = BRANCHES.replace("Exp (a)", "my.F <k = 0.5> (a)  k = Constant <value = int8 {1}> ()")
    text += function("F", "b = Elu <alpha: float = @k> (a)", "<k>")
    data, generator, refused = parse(text, w=normal(2)).SerializeToString(), random.Random(0), 0
    for _ in range(3000):
        mutated = bytearray(data)
        mutated[generator.randrange(len(data))] = generator.randrange(256)
        try:
            rewrite(load_model(mutated).graph)
        except ModelError:
            refused += 1
    assert 0 < refused < 3000


def test_a_long_chain_in_reverse_order_loads():
    body = "".join(f"v{i + 1} = Neg (v{i}) " for i in reversed(range(10_000)))
    model = load_model(parse(f"g (float v0) => (float v10000) {{ {body} }}"))
    assert [node.inputs for node in rewrite(model.graph).nodes] == [
        [f"v{i}"] for i in range(10_000)
    ]
