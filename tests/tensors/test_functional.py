import gc
import threading

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import assert_close, expected, floats, model_of, open_session

import texelrt
from texelrt import Tensor
from texelrt import functional as F
from texelrt.ops.table import OPS, PRIVATE
from texelrt.tensors import eager


@pytest.fixture
def gpu(config):
    with F.using(**config, strict=True):
        yield


@pytest.fixture
def vulkan():
    with F.using("vulkan", strict=True):
        yield


def reference(op_type, *inputs, **attributes):
    feeds = {f"x{at}": x for at, x in enumerate(inputs)}
    node = helper.make_node(op_type, list(feeds), ["y"], **attributes)
    return expected(model_of([node], feeds), feeds)[0]


def test_one_line_for_each_op(gpu):
    x, w = floats(1, 4, 6, 6), floats(4, 1, 3, 3)
    y = F.conv(Tensor(x), w, group=4, pads=[1, 1, 1, 1])
    y = F.max_pool(F.add(y, 1.5), kernel_shape=[2, 2], strides=[2, 2])
    want = reference("Conv", x, w, group=4, pads=[1, 1, 1, 1]) + np.float32(1.5)
    assert y.device.backend != "host"
    assert_close(y.numpy(), reference("MaxPool", want, kernel_shape=[2, 2], strides=[2, 2]))


def test_scatter(vulkan):
    y = F.scatter_nd(np.zeros(4, np.float32), [[1], [3], [1]], [1, 2, 4], reduction="add")
    assert_close(y.numpy(), np.float32([0, 5, 0, 2]))


def test_inputs_by_name_and_several_outputs(vulkan):
    x = floats(2, 6)
    assert_close(F.reduce_sum(x, axes=[1], keepdims=False).numpy(), x.sum(axis=1))
    assert_close(F.clip(x, max=0).numpy(), np.minimum(x, 0))
    assert_close(F.cast(x, to=np.int32).numpy(), x.astype(np.int32))
    left, right = F.split(x, [2, 4], axis=1)
    assert_close(F.concat(right, left, axis=1).numpy(), np.roll(x, 4, axis=1))


def test_an_op_of_many_inputs_takes_a_list_of_them(vulkan):
    x = Tensor(floats(2, 200))
    for joined in (F.concat([x, x], axis=0), F.concat(inputs=(x, x.numpy()), axis=0)):
        assert_close(joined.numpy(), np.concatenate([x.numpy()] * 2))
    assert_close(F.sum([x, x]).numpy(), x.numpy() * 2)


@pytest.mark.parametrize("name, rest", [("sum", [1]), ("max", []), ("mean", []), ("min", [-1])])
def test_what_looks_like_a_reduction_warns(vulkan, name, rest):
    with pytest.warns(UserWarning, match=f"reduces nothing.*reduce_{name}"):
        assert getattr(F, name)(floats(2, 3), *rest).shape == (2, 3)


@pytest.mark.filterwarnings("error")
def test_a_plain_elementwise_max_does_not_warn(vulkan):
    assert_close(F.max(floats(2, 3), 0.0).numpy(), np.maximum(floats(2, 3), 0))


def test_the_names_of_inputs_may_be_in_lower_case(vulkan):
    values, _ = F.top_k(x=floats(6), k=2)
    assert_close(values.numpy(), np.sort(floats(6))[:-3:-1])


def test_every_op_in_the_table_is_a_function():
    functions = {getattr(F, name).__doc__.split()[2] for name in dir(F)}
    absent = {op_type for domain, op_type in OPS if domain not in ("texelrt", PRIVATE)} - functions
    assert all(name in ("If", "Loop", "Scan") or "Sequence" in name for name in absent), absent
    assert F.matmul is F.mat_mul and {"and_", "max_pool", "scatter_nd"} <= set(dir(F))
    with pytest.raises(AttributeError, match="did you mean 'softmax'"):
        F.softmx  # noqa: B018


def test_operators_mean_what_they_do_in_numpy(vulkan):
    def apply(x, n, array):
        mask = (x > 0) & ~(n == 2) | (x <= -1) ^ (n != 1)
        return [-abs(2 - x) * x + array, array / x**2, x @ array.T, n / 2, n * 3 & 5, mask]

    x, n, array = floats(2, 3), np.int32([[1, 2, 3], [-3, 2, 1]]), floats(2, 3, seed=1)
    for got, want in zip(apply(Tensor(x), Tensor(n), array), apply(x, n, array), strict=True):
        assert isinstance(got, Tensor)
        assert_close(got.numpy(), want.astype(np.float32) if want.dtype == float else want)
    assert (Tensor(x) == "text") is False


@pytest.mark.parametrize(
    "index",
    [1, (-1, 2, 0), np.s_[:, -1], np.s_[..., ::-2], np.s_[None, 1:, ..., 1], np.s_[5:], np.s_[:]],
    ids=str,
)
def test_indexing(vulkan, index):
    x = floats(2, 3, 4)
    assert_close(Tensor(x)[index].numpy(), np.asarray(x[index]))


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: F.add(Tensor([1, 2]), 0.5), "cannot hold 0.5"),
        (lambda: F.add(Tensor([1, 2]), Tensor([1.0])), "convert one with cast"),
        (lambda: F.reduce_sum(floats(2), axis=0), "did you mean 'axes'"),
        (lambda: F.sum(floats(2), axis=0), "use reduce_sum"),
        (lambda: F.sqrt(Tensor([4])), "not int64"),
        (lambda: F.add(floats(2), floats(3)), "broadcast"),
        (lambda: F.add(floats(2)), "must be 2"),
        (lambda: F.softmax(floats(2), axes=0), "did you mean 'axis'"),
        (lambda: F.max_pool(floats(1, 1, 4, 4)), "kernel_shape"),
        (lambda: F.cast(floats(2), to="soup"), "takes a type"),
    ],
)
def test_a_wrong_call_names_the_cause(call, cause):
    with pytest.raises(texelrt.TexelError, match=cause):
        call()


def test_a_plan_serves_other_shapes(vulkan):
    F.relu(floats(5, 7))
    before = F.stats()
    for shape in [(5, 7), (3, 9), (11, 5)]:
        assert_close(F.relu(floats(*shape)).numpy(), np.maximum(floats(*shape), 0))
    assert F.stats().plans_built == before.plans_built


def test_flags_apply(vulkan, capsys):
    x = floats(1, 4, 5, 5)
    with texelrt.flags.override(print_shader="depthwise"):
        y = F.conv(x + Tensor(x), floats(4, 1, 3, 3), group=4)
    keys = [line for line in capsys.readouterr().out.splitlines() if line.startswith("// ====")]
    assert keys and all("depthwise_conv" in key for key in keys)
    with texelrt.flags.override(shape_uniforms=False):
        before = F.stats().shaders_compiled
        F.relu(y), F.relu(x)
        assert F.stats().shaders_compiled == before + 2


def test_a_tensor_moves_to_the_device_once(gpu):
    for array in (floats(200), np.arange(300).reshape(3, 100) * 2**33, floats(20, 7) > 0):
        tensor = Tensor(array)
        assert tensor.device.backend == "host"
        same = F.identity(tensor)
        assert tensor.device == same.device and same.device.backend != "host"
        assert_close(tensor.numpy(), array)


def test_tiny_ops_stay_on_the_host_unless_told():
    small = floats(3)
    with F.using("vulkan"):
        assert F.add(small, small).device.backend == "host"
        assert F.add(floats(128), 1).device.backend == "vulkan"
        outer = F.mul(floats(100, 1), floats(100))  # tiny operands, but not a tiny result
        assert outer.device.backend == "vulkan"
    for options in ({"strict": True}, {"cpu_forward": False}):
        with F.using("vulkan", **options):
            assert F.add(small, small).device.backend == "vulkan"


def test_a_tiny_model_stays_on_the_host_unless_told():
    nodes = [helper.make_node("Mul", ["x", "w"], ["t"]), helper.make_node("Relu", ["t"], ["y"])]
    model = model_of(nodes, {"x": floats(2, 4)}, constants={"w": floats(4)}, shapes={"x": ["n", 4]})
    for rows, options, hosted in [
        (2, {"strict": False}, 2),
        (32, {"strict": False}, 0),
        (2, {"strict": False, "cpu_forward": False}, 0),
        (2, {}, 0),
    ]:
        with open_session(model, **options) as session:
            (y,) = session.run(None, {"x": floats(rows, 4)})
            assert (session.stats.host_nodes, session.stats.dispatches) == (hosted, not hosted)
        assert_close(y, np.maximum(floats(rows, 4) * floats(4), 0))


def test_what_calls_keep_is_bounded(vulkan, monkeypatch):
    F.release()
    gc.collect()  # the errors of other tests hold tensors
    empty = F.stats().device_bytes
    monkeypatch.setattr(eager, "_MOST_PLANS", 3)
    x, held = floats(2, 2), []
    for alpha in range(12):  # each has a plan of its own
        assert_close(F.leaky_relu(x, alpha=alpha).numpy(), np.where(x > 0, x, x * alpha))
        held.append(F.stats().device_bytes)
    assert max(held[4:]) <= max(held[:4])
    y = F.neg(x)
    F.release()
    assert_close(y.numpy(), -x)
    del y
    assert F.stats().device_bytes == empty


def test_threads_share_tensors():
    x, results = Tensor(floats(300)), {}

    def work(scale):
        with F.using("vulkan", strict=True):
            results[scale] = [(x * scale).numpy() for _ in range(20)]

    threads = [threading.Thread(target=work, args=(scale,)) for scale in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for scale in range(3):
        assert_close(np.stack(results[scale]), np.tile(floats(300) * scale, (20, 1)))
