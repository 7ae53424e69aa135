"""PyTorch on CUDA, eager or as a replayed graph."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.workloads import Array, Feeds, Run, Workload

Forward = Callable[..., Tensor]


def load(
    workload: Workload, folder: Path, precision: str, graph: bool = False, device: str = "cuda"
) -> Run:
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    forward = _forward(workload, folder, precision, device)
    if graph:
        return _captured(forward, workload.feeds(precision))

    def run(feeds: Feeds) -> Array:
        return forward(*(torch.from_numpy(x).to(device) for x in feeds.values())).cpu().numpy()

    return run


def _forward(workload: Workload, folder: Path, precision: str, device: str) -> Forward:
    network = torch.load(workload.torch_path(folder), map_location=device, weights_only=False)
    if hasattr(network, "bert"):
        # Eager attention is for the export; PyTorch is at its best with its fused kernels.
        network.bert.set_attn_implementation("sdpa")
    if precision == "f16":
        network.half()
        if workload.length is None:
            network.to(memory_format=torch.channels_last)
            return lambda image: network(image.contiguous(memory_format=torch.channels_last))
    forward: Forward = network
    return forward


def _captured(forward: Forward, example: Feeds) -> Run:
    inputs = [torch.from_numpy(x).cuda() for x in example.values()]
    # The libraries must choose their kernels and allocate before the capture begins.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            forward(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = forward(*inputs)

    # The graph holds only the weights' addresses: the default argument keeps them allocated.
    def run(feeds: Feeds, _keep: Forward = forward) -> Array:
        for tensor, x in zip(inputs, feeds.values(), strict=True):
            tensor.copy_(torch.from_numpy(x), non_blocking=True)
        graph.replay()
        return output.cpu().numpy()

    return run
