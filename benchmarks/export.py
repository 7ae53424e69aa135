"""Write a network's files and its workloads' reference outputs."""

import io
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, numpy_helper

from benchmarks import networks
from benchmarks.runners.onnxruntime import cpu_session
from benchmarks.workloads import WORKLOADS, Workload


def write_network(name: str, folder: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    workloads = [workload for workload in WORKLOADS.values() if workload.network == name]
    first = workloads[0]
    network = networks.make(name)
    torch.save(network, first.torch_path(folder))
    exported = to_onnx(network, first)
    first.model_path(folder, "f32").write_bytes(exported)
    onnx.save(to_half(onnx.load_from_string(exported)), first.model_path(folder, "f16"))
    # The references come last, since they mark the network as built.
    session = cpu_session(first.model_path(folder), threads)
    for workload in workloads:
        np.save(workload.reference_path(folder), session.run(None, workload.feeds())[0])


def to_onnx(network: torch.nn.Module, workload: Workload) -> bytes:
    """Export with symbolic sizes, by TorchScript, the quicker of the two exporters."""
    feeds = workload.small().feeds()
    axes = {
        name: {at: size for at, size in enumerate(shape) if isinstance(size, str)}
        for name, shape in workload.inputs.items()
    }
    file = io.BytesIO()
    _use_eager_attention(network)
    torch.onnx.export(
        network,
        tuple(torch.from_numpy(value) for value in feeds.values()),
        file,  # type: ignore[arg-type]
        input_names=list(feeds),
        output_names=["output"],
        dynamic_axes={**axes, "output": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    return file.getvalue()


def _use_eager_attention(network: torch.nn.Module) -> None:
    """Asked for its weights, PyTorch's attention is plain products, a constant scale and softmax.

    Otherwise the scale is computed from sizes, in nodes that ONNX Runtime cannot fold in f16.
    """
    torch.backends.mha.set_fastpath_enabled(False)
    for module in network.modules():
        if isinstance(module, torch.nn.MultiheadAttention):
            module.register_forward_pre_hook(
                lambda _, args, kwargs: (args, {**kwargs, "need_weights": True}), with_kwargs=True
            )


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """Turn every f32 in the model to f16, in place: what exporting `network.half()` gives.

    Tracing in f16 on a CPU would take far longer.
    """
    graph = model.graph
    # Resize takes its scales in f32 whatever it resizes.
    scales = {node.input[2] for node in graph.node if node.op_type == "Resize"}
    for tensor in graph.initializer:
        _halve(tensor)
    for node in graph.node:
        if scales.intersection(node.output):
            continue
        for attribute in node.attribute:
            _halve(attribute.t)
            if node.op_type == "Cast" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.FLOAT16
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


def _halve(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.FLOAT:
        # The attention mask's most negative f32 must stay finite: it gets multiplied by zero.
        largest = torch.finfo(torch.float16).max
        values = torch.tensor(numpy_helper.to_array(tensor)).clamp_(-largest, largest).half()
        tensor.CopyFrom(numpy_helper.from_array(values.numpy(), tensor.name))
