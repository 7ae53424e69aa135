"""ncnn on Vulkan, from the ONNX file as pnnx converts it."""

import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import ncnn
import numpy as np

from benchmarks.workloads import Array, Feeds, Run, Workload


def load(workload: Workload, folder: Path, precision: str, half_sums: bool = True) -> Run:
    if ncnn.get_gpu_count() == 0:
        raise RuntimeError("ncnn found no Vulkan device")
    half = precision == "f16"
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = half
    net.opt.use_fp16_arithmetic = half and half_sums
    with tempfile.TemporaryDirectory() as scratch:
        _convert(workload, folder, Path(scratch))
        if net.load_param(f"{scratch}/m.ncnn.param") or net.load_model(f"{scratch}/m.ncnn.bin"):
            raise RuntimeError("ncnn could not load the converted model")
    if not net.opt.use_vulkan_compute:
        raise RuntimeError("ncnn fell back to the CPU")

    def run(feeds: Feeds) -> Array:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(feeds["image"][0]))
            status, output = extractor.extract("out0")
        if status:
            raise RuntimeError(f"ncnn's run failed with status {status}")
        return np.array(output).reshape(1, -1)

    return run


def _convert(workload: Workload, folder: Path, scratch: Path) -> None:
    # pnnx writes beside its input. Its Python wrapper would import PyTorch, which takes seconds.
    (scratch / "m.onnx").write_bytes(workload.model_path(folder).read_bytes())
    pnnx = str(distribution("pnnx").locate_file("pnnx/pnnx"))
    shape = ",".join(map(str, workload.feeds()["image"].shape))
    subprocess.run([pnnx, "m.onnx", f"inputshape=[{shape}]", "fp16=0"], cwd=scratch, check=True)
