"""ONNX's back end interface. Keyword arguments are those of `InferenceSession`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from texelrt.errors import InputError, OptionError
from texelrt.session import InferenceSession

__all__ = ["Backend", "BackendRep", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._outputs = base.namedtupledict("Outputs", [x.name for x in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are a dict, a list in the model's order, or the only array."""
        names = [port.name for port in self.session.get_inputs()]
        return self._outputs(*self.session.run(None, _feeds(names, inputs)))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """ONNX's devices say where the arrays are, and ours are NumPy's."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`gpu` stands for the session's `device`, a name that ONNX has taken."""
        if not cls.supports_device(device):
            raise OptionError(f"the device must be 'CPU', not {device!r}; choose a GPU with gpu=")
        return BackendRep(InferenceSession(model, device=kwargs.pop("gpu", None), **kwargs))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        feeds = _feeds([name for name in node.input if name], inputs)
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in zip(feeds, map(np.asarray, feeds.values()), strict=True)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        newest = {"": onnx.defs.onnx_opset_version()}
        newest["ai.onnx.ml"] = onnx.defs.onnx_ml_opset_version()
        version = kwargs.pop("opset_version", newest.get(node.domain, 1))
        model = helper.make_model(
            helper.make_graph([node], "node", ports, outputs),
            opset_imports=[helper.make_opsetid(node.domain, version)],
        )
        return cls.run_model(model, feeds, device, **kwargs)


def _feeds(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"{len(values)} values were given for the inputs {list(names)}")
    return dict(zip(names, values, strict=True))


# ONNX's test runner, and other tools, take a module with these as a back end.
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
