"""`IOBinding`: inputs and outputs that are set ahead of a run, by value or by pointer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from texelrt.compat import library
from texelrt.compat.options import ignore
from texelrt.compat.route import Route
from texelrt.compat.values import OrtValue, copy_of, device_name, element_dtype, holding, value_at
from texelrt.errors import InputError, TexelError, UnsupportedError


@dataclass
class _Open:
    """An output whose memory the run provides."""

    device: str
    last: OrtValue | None = None  # as in onnxruntime, the next run writes into it


@dataclass
class _Foreign:
    """Memory that only onnxruntime can reach, such as CUDA's, and the call that binds it there."""

    method: str
    arguments: tuple[Any, ...]
    last: Any = None


class IOBinding:
    def __new__(cls, session: Any) -> Any:
        """A session that was opened before `install` needs onnxruntime's own."""
        if isinstance(session._sess, Route):
            return super().__new__(cls)
        return library.real().IOBinding(session)

    def __init__(self, session: Any) -> None:
        self._route: Route = session._sess
        self._inputs: dict[str, OrtValue | _Foreign] = {}
        self._outputs: dict[str, OrtValue | _Open | _Foreign] = {}

    @property
    def _iobinding(self) -> IOBinding:
        return self

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._bind_input(name, holding(np.asarray(arr_on_cpu, order="C"), shared=True))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        arguments = device_type, device_id, element_type, shape, buffer_ptr
        self._bind_input(name, _pointed_at("bind_input", *arguments))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind_input(name, _adopted("bind_ortvalue_input", ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._bind_output(name, _Open(device_name(device_type)))
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound by pointer needs element_type and shape")
        else:
            arguments = device_type, device_id, element_type, shape, buffer_ptr
            self._bind_output(name, _pointed_at("bind_output", *arguments))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._bind_output(name, _adopted("bind_ortvalue_output", ortvalue))

    def get_outputs(self) -> list[Any]:
        values = (x if isinstance(x, OrtValue) else x.last for x in self._outputs.values())
        return [holding(None) if value is None else value for value in values]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = self.get_outputs()
        self._route.read_on_host.update(self._outputs)
        return [copy_of(x._content) if isinstance(x, OrtValue) else x.numpy() for x in values]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    synchronize_inputs = synchronize_outputs = ignore  # a run ends before it returns

    def _bind_input(self, name: str, value: OrtValue | _Foreign) -> None:
        if name not in self._route.input_names:
            problem = InputError(f"Failed to find input name {name!r} in the model")
            raise library.translated(problem, RuntimeError)
        self._inputs[name] = value

    def _bind_output(self, name: str, value: OrtValue | _Open | _Foreign) -> None:
        self._outputs[name] = value

    def _run(self, run_options: Any) -> None:
        try:
            if not self._outputs:
                raise InputError("At least one output should be requested.")
            self._route.attempt(self._run_here, partial(self._run_there, run_options), run_options)
        except TexelError as error:
            raise library.translated(error, RuntimeError) from None

    def _run_here(self, session: Any) -> None:
        route, outputs = self._route, self._outputs
        for name, value in (*self._inputs.items(), *outputs.items()):
            if isinstance(value, _Foreign):
                raise UnsupportedError(f"{name!r} is bound to memory that is not texelrt's")
        feeds = {name: x._content for name, x in self._inputs.items() if isinstance(x, OrtValue)}
        kept = [name for name, target in outputs.items() if self._may_stay(name, target)]
        results = session.run(list(outputs), route.completed(feeds), on_device=kept)
        for (name, target), result in zip(outputs.items(), results, strict=True):
            if isinstance(target, OrtValue) and not _fits(result, target):
                raise InputError(
                    f"the output {name!r} is {result.dtype} {list(result.shape)}, "
                    f"but is bound to {target._tensor.dtype} {target.shape()}"
                )
        for (name, target), result in zip(outputs.items(), results, strict=True):
            if isinstance(target, _Open):
                route.read_on_host.discard(name)
                self._fill(name, target, result)
            elif isinstance(target, OrtValue):
                target._store(result)

    def _may_stay(self, name: str, target: OrtValue | _Open | _Foreign) -> bool:
        """A cache is fed back unread. What was read after the last run comes with this one."""
        value = target if isinstance(target, OrtValue) else target.last
        return not (value and value._shared) and name not in self._route.read_on_host

    def _fill(self, name: str, target: _Open, result: Any) -> None:
        if target.last and _fits(result, target.last):
            target.last._store(result)
        else:
            target.last = holding(result, target.device)
            target.last._on_share = partial(self._route.read_on_host.add, name)

    def _run_there(self, run_options: Any, session: Any) -> None:
        theirs = session.io_binding()
        for bound, method in (self._inputs, "input"), (self._outputs, "output"):
            for name, value in bound.items():
                if isinstance(value, _Foreign):
                    getattr(theirs, value.method)(name, *value.arguments)
                elif isinstance(value, _Open):
                    theirs.bind_output(name)
                else:
                    getattr(theirs, f"bind_ortvalue_{method}")(name, value)
        session.run_with_iobinding(theirs, self._route.options_there(run_options))
        for (name, target), result in zip(self._outputs.items(), theirs.get_outputs(), strict=True):
            if isinstance(target, _Open) and result.is_tensor():
                self._fill(name, target, OrtValue(result)._content.copy())
            elif not isinstance(target, OrtValue):
                target.last = result


def _fits(result: Any, value: Any) -> bool:
    if not (isinstance(value, OrtValue) and value.is_tensor() and hasattr(result, "dtype")):
        return False
    return bool((result.dtype, result.shape) == (value._tensor.dtype, value._tensor.shape))


def _pointed_at(method: str, *arguments: Any) -> OrtValue | _Foreign:
    device, _, element_type, shape, address = arguments
    value = value_at(device, address, element_dtype(element_type), list(map(int, shape)))
    return value or _Foreign(method, arguments)


def _adopted(method: str, value: Any) -> OrtValue | _Foreign:
    if isinstance(value, OrtValue):
        return value
    on_host = value.is_tensor() and value.device_name() == "cpu"
    return OrtValue(value) if on_host else _Foreign(method, (value,))
