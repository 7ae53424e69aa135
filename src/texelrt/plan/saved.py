"""Keeps on disk the dispatches that scheduling made: building them is most of a start.

The key holds all that scheduling reads, the example sizes too, so a hit gives just the plan that a
miss would. Scheduling also adds quotients and guards to the scope, and a hit adds the same ones.
Entries are JSON. None of their text is run: sizes are built again from integers.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from texelrt.cache import DiskCache, code_digest
from texelrt.kernels.kernel import Dispatch, Target
from texelrt.primitives.tensor import Tensor
from texelrt.shader.saved import SavedShader, save
from texelrt.sizes.size import Dim, Scope, Size

Recipe: TypeAlias = tuple[str, ...]  # a kernel's words and the lines of its description


class SavedSchedules:
    """`tensors` gives, for each distinct kernel of a plan, the tensors that it names."""

    def __init__(
        self,
        cache: DiskCache,
        scope: Scope,
        target: Target,
        tensors: Mapping[Recipe, Sequence[Tensor]],
    ) -> None:
        self._cache, self._scope, self._tensors = cache, scope, tensors
        self._atoms = len(scope.atoms)
        state = [scope.atoms, list(scope.guards), scope.multiples, scope.steering]
        self._key = f"dispatches {code_digest()} {type(target)} {vars(target)} {state} {[*tensors]}"

    def load(self) -> dict[Recipe, list[Dispatch]]:
        entry = self._cache.get(self._key)
        if entry is None:
            return {}
        saved, scope = json.loads(entry), self._scope
        for top, bottom in saved["quotients"]:
            scope.quotient(self._dim(top), self._dim(bottom))
        for size, comparison, number in saved["guards"]:
            scope.guards[self._size(size), comparison, int(number)] = None
        scope.multiples.update((self._size(size), int(n)) for size, n in saved["multiples"])
        if scope.steering is not None:
            scope.steering |= dict.fromkeys(map(self._size, saved["steering"]))
        return {
            recipe: [self._dispatch(dispatch, tensors) for dispatch in dispatches]
            for (recipe, tensors), dispatches in zip(
                self._tensors.items(), saved["kernels"], strict=True
            )
            if dispatches is not None
        }

    def _size(self, terms: list[Any]) -> Size:
        size = self._scope.make({tuple(map(int, term)): int(factor) for term, factor in terms})
        assert isinstance(size, Size)
        return size

    def _dim(self, saved: int | list[Any]) -> Dim:
        return self._size(saved) if isinstance(saved, list) else int(saved)

    def _dispatch(self, saved: dict[str, Any], tensors: Sequence[Tensor]) -> Dispatch:
        x, y = map(self._dim, saved["grid"])
        return Dispatch(
            SavedShader(saved["shader"]),
            [None if at is None else tensors[at] for at in saved["tensors"]],
            list(map(self._dim, saved["uniforms"])),
            (x, y),
            saved["errors"],
        )

    def save(self, dispatches: Mapping[Recipe, Sequence[Dispatch]]) -> None:
        scope = self._scope
        added = scope.atoms[self._atoms :]
        if any(atom.kind != "quotient" for atom in added):
            return  # only quotients can be built again
        saved = {
            "quotients": [list(map(_plain, atom.needs)) for atom in added],
            "guards": [(_plain(size), *test) for size, *test in scope.guards],
            "multiples": [(_plain(size), n) for size, n in scope.multiples.items()],
            "steering": list(map(_plain, scope.steering or ())),
            "kernels": [_kernel(dispatches[r], tensors) for r, tensors in self._tensors.items()],
        }
        self._cache.put(self._key, json.dumps(saved).encode())


def _plain(dim: Dim) -> Any:
    return list(dim.terms.items()) if isinstance(dim, Size) else int(dim)


def _kernel(dispatches: Sequence[Dispatch], tensors: Sequence[Tensor]) -> list[Any] | None:
    """None for a kernel whose schedule makes tensors of its own: it is scheduled every time."""
    places: dict[Tensor | None, int | None] = {t: at for at, t in enumerate(tensors)}
    places[None] = None
    if any(tensor not in places for dispatch in dispatches for tensor in dispatch.tensors):
        return None
    return [
        {
            "shader": save(dispatch.shader),
            "tensors": [places[tensor] for tensor in dispatch.tensors],
            "uniforms": list(map(_plain, dispatch.uniforms)),
            "grid": list(map(_plain, dispatch.grid)),
            "errors": dispatch.errors,
        }
        for dispatch in dispatches
    ]
