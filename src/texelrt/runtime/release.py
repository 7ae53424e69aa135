"""Frees a closed model's weights now, and not at some later garbage collection."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import numpy as np

from texelrt.graph.model import Graph
from texelrt.primitives.types import Array

_WORTH_COLLECTING = 2**24  # bytes; a collection takes tens of milliseconds


def without_weights(graph: Graph) -> Graph:
    """Only its inputs and outputs."""
    return replace(graph, nodes=[], constants={})


def let_go(graph: Graph) -> AbstractContextManager[None]:
    """For a block that drops the graph. Plans refer to its weights from cycles.

    A mapped file always counts, since Windows lets nobody replace or remove it.
    """
    arrays = list(_weights(graph))
    large = sum(array.nbytes for array in arrays) >= _WORTH_COLLECTING
    watched = arrays if large else [owner for a in arrays if (owner := _mapping(a)) is not None]
    return _collecting(list(map(weakref.ref, watched)))


@contextmanager
def _collecting(watched: list[weakref.ref[Array]]) -> Iterator[None]:
    yield
    # Each collection frees a layer of expressions, which then lets go of the next.
    while any(ref() is not None for ref in watched) and gc.collect():
        pass


def _weights(graph: Graph) -> Iterator[Array]:
    yield from graph.constants.values()
    for node in graph.nodes:
        for value in node.attributes.values():
            if isinstance(value, Graph):
                yield from _weights(value)
            elif isinstance(value, np.ndarray):
                yield value


def _mapping(array: object) -> Array | None:
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return array if isinstance(array, np.memmap) else None
