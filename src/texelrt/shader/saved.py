"""Shaders as plain data for JSON, and back."""

from __future__ import annotations

import json
from dataclasses import astuple
from functools import cached_property
from typing import Any

from texelrt.pauses import pause
from texelrt.shader.builder import Builder
from texelrt.shader.ir import Memory, Shader, Value


def save(shader: Shader) -> dict[str, Any]:
    memories = shader.bindings + shader.variables
    numbers: dict[Value, int] = {}

    def data(item: Any) -> Any:
        if isinstance(item, Memory):
            return {"memory": memories.index(item)}
        return list(map(data, item)) if isinstance(item, tuple) else item

    def row(value: Value) -> list[Any]:
        pause()
        numbers[value] = len(numbers)
        inside = None if value.body is None else list(map(row, value.body))
        args = [numbers[arg] for arg in value.args]
        return [value.op, value.type, args, data(value.data), inside]

    body = json.dumps(list(map(row, shader.body)), separators=(",", ":"))
    numbers.clear()  # `row` refers to itself, so this would wait for the collector
    return {
        "facts": [shader.key, shader.words, shader.workgroup, shader.uniforms, shader.subgroup],
        "bindings": list(map(astuple, shader.bindings)),
        "variables": list(map(astuple, shader.variables)),
        "body": body,
    }


class SavedShader(Shader):
    """Its body is read only when asked for, which a driver that has seen the key never does."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.key, self.words, self.workgroup, self.uniforms, self.subgroup = saved["facts"]
        self.bindings = [Memory(*fields) for fields in saved["bindings"]]
        self.variables = [Memory(*fields) for fields in saved["variables"]]
        self._body: str = saved["body"]

    @cached_property
    def body(self) -> list[Value]:  # type: ignore[override]
        builder, memories = Builder(self.workgroup), self.bindings + self.variables
        values: list[Value] = []

        def data(item: Any) -> Any:
            if isinstance(item, dict):
                return memories[item["memory"]]
            return tuple(map(data, item)) if isinstance(item, list) else item

        def block(rows: list[Any], depth: int) -> list[Value]:
            body = []
            for op, type, args, item, inside in rows:
                operands = tuple(values[arg] for arg in args)
                own = depth + (inside is not None)
                values.append(Value(builder, op, type, operands, data(item), own))
                body.append(values[-1])
                if inside is not None:
                    body[-1].body = block(inside, own)
            return body

        return block(json.loads(self._body), 0)
