"""ONNX Runtime: its WebGPU plugin as a peer, and its CPU as the reference."""

import os
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Without this the plugin offers no device where it cannot see a GPU on the PCI bus, as in many
# containers. It still takes the fastest adapter there is.
os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"

import numpy as np
import onnxruntime as ort

from benchmarks.workloads import Array, Feeds, Run, Workload


def cpu_session(path: Path, threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def load(workload: Workload, folder: Path, precision: str, capture: bool = False) -> Run:
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [d for d in ort.get_ep_devices() if d.ep_name == plugin.get_ep_name()]
    options = ort.SessionOptions()
    settings = {
        "enableInt64": "1",
        "validationMode": "disabled",
        "enableGraphCapture": str(int(capture)),
    }
    options.add_provider_for_devices(devices[:1], settings)
    options.enable_mem_pattern = not capture
    # Fixed sizes let it fold the shape arithmetic away, which graph capture needs.
    for name, size in workload.dims.items():
        options.add_free_dimension_override_by_name(name, size)
    # With fallback on, a failure would be timed on the CPU under the GPU's name.
    session = ort.InferenceSession(
        workload.model_path(folder, precision), options, enable_fallback=False
    )
    if plugin.get_ep_name() not in session.get_providers():
        raise RuntimeError("ONNX Runtime did not take its WebGPU provider")
    if capture:
        return _bound(session, workload.feeds(precision))
    return lambda feeds: session.run(None, feeds)[0]


def _bound(session: Any, example: Feeds) -> Run:
    """Run through fixed device buffers, which a captured graph reads and writes at each replay."""
    allocate = session.create_ortvalue_from_shape_and_type
    inputs = {name: allocate(x.shape, x.dtype.type, "webgpu") for name, x in example.items()}
    (output,) = session.get_outputs()
    dtype = np.float16 if output.type == "tensor(float16)" else np.float32
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(output.name, allocate(output.shape, dtype, "webgpu"))

    def run(feeds: Feeds) -> Array:
        for name, value in inputs.items():
            value.update_inplace(feeds[name])
        session.run_with_iobinding(binding)
        return np.asarray(binding.copy_outputs_to_cpu()[0])

    return run
