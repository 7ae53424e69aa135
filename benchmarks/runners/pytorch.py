"""PyTorch on CUDA, eager, as a replayed graph, or compiled inside such a graph."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.workloads import Array, Feeds, Run, Workload

Forward = Callable[..., Tensor]
# Several models are compiled at once.
COMPILE_THREADS = 4


def load(
    workload: Workload,
    folder: Path,
    precision: str,
    graph: bool = False,
    compiled: bool = False,
    device: str = "cuda",
) -> Run:
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = compiled
    torch.backends.cudnn.allow_tf32 = compiled
    torch.backends.cudnn.benchmark = True
    forward = _forward(workload, folder, precision, device, precision == "f16" or compiled)
    if compiled:
        forward = _compiled(forward)
    if graph:
        return _captured(forward, workload.feeds(precision))

    def run(feeds: Feeds) -> Array:
        return forward(*(torch.from_numpy(x).to(device) for x in feeds.values())).cpu().numpy()

    return run


def _forward(
    workload: Workload, folder: Path, precision: str, device: str, channels_last: bool
) -> Forward:
    network = torch.load(workload.torch_path(folder), device, weights_only=False, mmap=True)
    if hasattr(network, "bert"):
        # Eager attention is for the export; PyTorch is at its best with its fused kernels.
        network.bert.set_attn_implementation("sdpa")
    # This also lays an LSTM's weights side by side, as cuDNN wants them.
    network.to(torch.float16 if precision == "f16" else torch.float32)
    if channels_last and len(next(iter(workload.inputs.values()))) == 4:
        network.to(memory_format=torch.channels_last)
        return lambda x, *rest: network(x.contiguous(memory_format=torch.channels_last), *rest)
    forward: Forward = network
    return forward


def _compiled(forward: Forward) -> Forward:
    """An LSTM is left to cuDNN, since the compiler does not take it."""
    from torch._inductor import config

    config.freezing = True
    config.compile_threads = COMPILE_THREADS
    # That fast path is one opaque op, which the compiler could not fuse with its neighbours.
    torch.backends.mha.set_fastpath_enabled(False)
    return torch.compile(forward, dynamic=False)


def _captured(forward: Forward, example: Feeds) -> Run:
    """The graph holds the copies from and to pinned memory too."""
    sources = [torch.from_numpy(x).pin_memory() for x in example.values()]
    inputs = [x.cuda() for x in sources]
    # The libraries must choose their kernels and allocate before the capture begins.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            output = forward(*inputs)
    torch.cuda.synchronize()
    result = torch.empty(output.shape, dtype=output.dtype, pin_memory=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for tensor, source in zip(inputs, sources, strict=True):
            tensor.copy_(source, non_blocking=True)
        result.copy_(forward(*inputs).contiguous(), non_blocking=True)

    # The graph holds only addresses: the default argument keeps what is there allocated.
    def run(feeds: Feeds, _keep: object = (forward, inputs)) -> Array:
        for source, x in zip(sources, feeds.values(), strict=True):
            source.copy_(torch.from_numpy(x))
        graph.replay()
        torch.cuda.synchronize()
        return result.numpy().copy()

    return run
