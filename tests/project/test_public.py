"""The public names. Programs rely on each, so one may be added here, but never taken away."""

import dataclasses
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import texelrt
import texelrt.backend
from texelrt.backends.base import Device, Stats
from texelrt.cli import app
from texelrt.tensors.jit import Jitted

TOP = """
    DeviceError InferenceSession InputError LanguageModel ModelError OptionError State Tensor
    TexelError UnsupportedError __version__ accelerate compat devices export_web flags
    from_torch functional jit
"""
TENSOR = """
    T all any argmax argmin argsort astype clip copy cumprod cumsum device dot dtype flatten
    diagonal trace
    item itemsize mT max mean min nbytes ndim nonzero numpy prod ravel repeat reshape round
    shape size squeeze std sum swapaxes take to_device tolist transpose var
"""
NUMPY = """
    abs absolute acos acosh add all allclose any arange arccos arcsin arctan arctan2 argmax
    argmin argsort array asarray asin asinh astype atan atan2 atanh bfloat16 bitwise_and
    bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor bool
    broadcast_arrays broadcast_shapes broadcast_to can_cast ceil clip concat concatenate conj
    copysign cos cosh count_nonzero cumprod cumsum cumulative_prod cumulative_sum diff divide
    dot e einsum empty empty_like equal exp expand_dims expm1 eye finfo flip float16 float32
    float64 floor floor_divide from_dlpack full full_like greater greater_equal hypot iinfo imag
    inf int16 int32 int64 int8 isclose isdtype isfinite isin isinf isnan less less_equal
    linspace log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor
    matmul matrix_transpose max maximum mean meshgrid min minimum mod moveaxis multiply nan
    negative newaxis nextafter nonzero not_equal ones ones_like outer pad permute_dims pi
    positive pow power prod ravel real reciprocal remainder repeat reshape result_type roll
    round searchsorted sign signbit sin sinh sort split sqrt square squeeze stack std subtract
    sum swapaxes take take_along_axis tan tanh tensordot tile transpose tril triu trunc uint16
    uint32 uint64 uint8 unique unique_all unique_counts unique_inverse unique_values unstack var
    vecdot where zeros zeros_like diagonal hstack trace vstack
"""
FLAGS = """
    print_shader shape_uniforms cpu_forward cache_dir storage packed_dim pack max_texture_size
    max_size_for_narrow_texture auto_squarify_narrow_texture self_check disable replan
"""
STATS = """
    shaders_compiled plans_built recordings submits allocations bytes_moved dispatches
    host_nodes device_bytes
"""
NAMES = {
    texelrt: TOP,
    texelrt.backend: "Backend BackendRep prepare run_model run_node supports_device",
    texelrt.compat: "install uninstall",
    texelrt.flags: "Flags override resolve",
    texelrt.numpy: NUMPY,
    texelrt.pytorch: "Counts accelerate backend counts from_torch",
    texelrt.InferenceSession: (
        "check close device get_inputs get_outputs profile run stats tune warmup"
    ),
    texelrt.LanguageModel: "chat close device generate logits stats tokenize",
    texelrt.State: "device dtype ndim numpy reset shape size",
    texelrt.Tensor: TENSOR,
    texelrt.flags.Flags: FLAGS,
    Jitted: "close device numpy profile stats",
    Device: "backend driver features index kind memory name",
    Stats: STATS,
}
ARGUMENTS = {
    texelrt.InferenceSession: "model backend device precision strict",
    texelrt.InferenceSession.run: "self output_names input_feed on_device",
    texelrt.InferenceSession.tune: "self input_feed tries",
    texelrt.LanguageModel: "source context",
    texelrt.State: "shape dtype",
    texelrt.Tensor: "values dtype",
    texelrt.from_torch: "module example_inputs dynamic_shapes",
    texelrt.functional.using: "backend device precision strict",
}


def public(thing):
    if dataclasses.is_dataclass(thing):
        return [field.name for field in dataclasses.fields(thing)]
    return getattr(thing, "__all__", [name for name in dir(thing) if not name.startswith("_")])


@pytest.mark.parametrize("thing", NAMES, ids=lambda thing: thing.__name__)
def test_names(thing):
    assert sorted(public(thing)) == sorted(NAMES[thing].split())


@pytest.mark.parametrize("function", ARGUMENTS, ids=lambda function: function.__qualname__)
def test_arguments_keep_their_names_and_places(function):
    wanted = ARGUMENTS[function].split()
    assert list(inspect.signature(function).parameters)[: len(wanted)] == wanted


def test_commands():
    wanted = "bench chat check demo devices exec export flags inspect run tune"
    assert sorted(typer.main.get_command(app).commands) == wanted.split()


def test_importing_loads_no_driver_and_no_onnx():
    code = "import sys, texelrt; texelrt.from_torch; print(*sys.modules)"
    env = {**os.environ, "PYTHONPATH": str(Path(texelrt.__file__).parents[1])}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()
    assert "texelrt" in loaded
    assert not {"numpy", "onnx", "onnxruntime", "torch", "vulkan", "wgpu"} & set(loaded)
