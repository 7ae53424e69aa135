"""The package `onnxruntime`, for where it is not installed."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import onnx

from texelrt.compat import library, options
from texelrt.compat.describe import ModelMetadata
from texelrt.errors import UnsupportedError
from texelrt.session import NodeArg

VERSION = "1.23.0"  # of the interface that is followed, for programs that test it
# Packages import these at their top, and use them only to quantize or optimize a model.
_TOOLS = ("onnxruntime.quantization", "onnxruntime.tools", "onnxruntime.transformers")
_CLASSES = (
    options.ExecutionMode,
    options.ExecutionOrder,
    options.GraphOptimizationLevel,
    options.RunOptions,
    options.SessionOptions,
    ModelMetadata,
    NodeArg,
)
_WITHOUT_EFFECT = (
    "disable_telemetry_events",
    "enable_telemetry_events",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
)


class TypeHelper:
    """What optimum takes from `onnxruntime.transformers.io_binding_helper`."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        code = onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(")[:-1].upper())
        return onnx.helper.tensor_dtype_to_np_dtype(code).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        name = np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name
        return getattr(sys.modules["torch"], name)


class _Missing(type):
    """A tool's name. It can be imported, subclassed and given as a default, but not called."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Missing(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(f"{cls.__name__} needs onnxruntime itself: pip install onnxruntime")


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        about = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {VERSION}\n"
        return {"METADATA": about, "top_level.txt": "onnxruntime\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class StandIn:
    """An entry of `sys.meta_path`, which serves the modules and the package's metadata."""

    def __init__(self, interface: Mapping[str, object]) -> None:
        public = {
            **{each.__name__: each for each in _CLASSES},
            **dict.fromkeys(_WITHOUT_EFFECT, options.ignore),
            **interface,
            "get_all_providers": library.available_providers,
            "get_build_info": lambda: "texelrt",
            "get_version_string": lambda: VERSION,
        }
        self._modules: dict[str, Mapping[str, object]] = {
            "onnxruntime": {**public, "__version__": VERSION, "__file__": __file__},
            "onnxruntime.capi": {},
            "onnxruntime.capi._pybind_state": public | library.ERRORS,
            "onnxruntime.capi.onnxruntime_pybind11_state": public | library.ERRORS,
            "onnxruntime.capi.onnxruntime_inference_collection": {
                **public,
                "Session": interface["InferenceSession"],
            },
        }

    @property
    def core(self) -> list[str]:
        """The modules that importing onnxruntime loads."""
        return list(self._modules)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._modules or ".".join(name.split(".")[:2]) in _TOOLS:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return sys.modules.get(spec.name)  # `texelrt exec` installs in the middle of an import

    def exec_module(self, module: ModuleType) -> None:
        def tool(name: str) -> object:
            if name.startswith("__"):
                raise AttributeError(name)
            return _Missing(f"{module.__name__}.{name}", (), {})

        tools = {"__getattr__": tool, "TypeHelper": TypeHelper}
        vars(module).update(self._modules.get(module.__name__, tools))

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if getattr(context, "name", None) in (None, "onnxruntime"):
            yield _Distribution()
