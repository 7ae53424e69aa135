"""Builds a random graph, with feeds of several shapes for it."""

import random
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort
from support.gpu_tools import model_of, reference

RUNS = 4
SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 32, 33, 70, 132]
LARGE_SIZES = [1, 2, 3, 12, 48, 64, 65, 96, 128, 200, 256, 384, 1030]  # which reach the wide tiles
# onnxruntime refuses empty inputs to these, crashes, or leaves the result unwritten.
_NEVER_EMPTY = (
    "MatMul",
    "Normalization",
    "Conv",
    "ConvTranspose",
    "Pool",
    "Resize",
    "Pad",
    "Trilu",
    "TopK",
)


class Unsuited(Exception):
    """A step does not suit the value that was drawn for it."""


def need(condition):
    if not np.all(condition):
        raise Unsuited


def is_large(seed):
    return seed % 16 == 5


def is_long(seed):
    """Whether it may have a reduction of over 16,384 terms. All large graphs may."""
    return seed % 4 == 1


def fixed(size):
    return np.full(RUNS, size)


def literal(dim):
    need(dim == dim[0])
    return int(dim[0])


def count(dims):
    return np.prod([fixed(1), *dims], axis=0)


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dims: list  # each is an array of its sizes in the runs
    dtype: type = np.float32
    exact: bool = False  # nothing before it rounds, so comparing it cannot go either way

    @property
    def rank(self):
        return len(self.dims)


class Builder(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes, self.values, self.constants, self.shapes = [], [], {}, {}
        self.feeds = [{} for _ in range(RUNS)]
        self.lengths, self.most = (LARGE_SIZES, 300_000) if is_large(seed) else (SIZES, 12_000)
        self.long = is_long(seed)
        self.symbols = [np.array(self.choices(self.lengths, k=RUNS)) for _ in range(3)]
        self.changes = self.choice([0, 0.3, 0.6])
        self.hollow = np.arange(RUNS) == (2 if seed % 8 == 7 else -1)  # a run with empty tensors
        self.symbols[0][self.hollow] = 0

    def dim(self):
        if self.random() < self.changes:
            return self.choice(self.symbols)
        return fixed(self.choice(self.lengths))

    def data(self, shape, dtype, scale=1):
        if dtype is np.float32:
            return np.asarray(self.numbers.integers(-16, 17, shape) / 8 * scale, dtype)
        if dtype is np.bool_:
            return np.asarray(self.numbers.random(shape) < 0.5)
        most = 2**40 if dtype is np.int64 and self.random() < 0.3 else 20
        return np.asarray(self.numbers.integers(-most, most, shape), dtype)

    def feed(self, dims, dtype=np.float32, make=None):
        need(count(dims) <= self.most)
        name = f"x{len(self.shapes)}"
        for run, feeds in enumerate(self.feeds):
            shape = [int(dim[run]) for dim in dims]
            feeds[name] = np.asarray(make(shape, run), dtype) if make else self.data(shape, dtype)
        self.shapes[name] = [self._declared(dim) for dim in dims]
        return Value(name, list(dims), dtype, exact=True)

    def _declared(self, dim):
        if (dim == dim[0]).all():
            return int(dim[0])
        return self.choice([None, "n" + "_".join(map(str, dim))])

    def constant(self, array, dtype=None):
        name, array = f"c{len(self.constants)}", np.asarray(array, dtype)
        self.constants[name] = array
        return Value(name, list(map(fixed, array.shape)), array.dtype.type, exact=True)

    def ints(self, values):
        return self.constant(values, np.int64)

    def operand(self, dims, dtype=np.float32, scale=1):
        """An earlier value of this shape, a constant or a new input."""
        alike = [v for v in self.values if v.dtype is dtype and np.array_equal(v.dims, dims)]
        if alike and scale == 1 and self.random() < 0.7:
            return self.choice(alike)
        need(count(dims) <= self.most)
        if all((dim == dim[0]).all() for dim in dims) and self.random() < 0.6:
            return self.constant(self.data(list(map(literal, dims)), dtype, scale))
        value = self.feed(dims, dtype, lambda shape, run: self.data(shape, dtype, scale))
        return replace(value, exact=scale == 1)

    def pick(self, dtype=None, rank=0):
        """Mostly a recent value, so that graphs are deep."""
        found = [v for v in self.values if dtype in (None, v.dtype) and v.rank >= rank]
        need(bool(found))
        return found[-1] if self.random() < 0.6 else self.choice(found)

    def new_name(self, start):
        return f"{start}{len(self.nodes)}"

    def _node(self, op_type, inputs, outputs, attributes):
        if op_type.endswith(_NEVER_EMPTY):
            need([count(x.dims) > 0 for x in inputs if x])
        names = [self.new_name("v") + "_" * at for at in range(outputs)]
        given = [x.name if x else "" for x in inputs]
        self.nodes.append(helper.make_node(op_type, given, names, **attributes))
        return names

    def _value(self, name, inputs, dims, dtype, exact):
        need(len(dims) <= 6 and (count(dims) <= self.most) & ((count(dims) > 0) | self.hollow))
        exact = (exact or dtype is not np.float32) and all(x.exact for x in inputs if x)
        return Value(name, dims, dtype, exact)

    def tried(self, op_type, inputs, exact=False, outputs=1, **attributes):
        """One of a node's results, with the shape and the type that onnxruntime gives it."""
        name = self.choice(self._node(op_type, inputs, outputs, attributes))
        model, runs = self._model_for([name])
        try:
            session = reference(model)
            results = [session.run(None, feeds)[0] for feeds in runs]
        except (ort.Fail, ort.InvalidArgument, ort.NotImplemented, ort.RuntimeException):
            raise Unsuited from None
        dims = list(np.array([result.shape for result in results]).T)
        return self._value(name, inputs, dims, results[0].dtype.type, exact)

    def op(self, op_type, inputs, dims=None, dtype=None, exact=False, **attributes):
        """`exact` says that the op does not round. The shape and type are the first input's."""
        (name,) = self._node(op_type, inputs, 1, attributes)
        dims = inputs[0].dims if dims is None else list(dims)
        return self._value(name, inputs, dims, dtype or inputs[0].dtype, exact)

    def sizes(self, dims):
        """A shape as a tensor, computed from other tensors' shapes as exporters do."""
        parts = []
        for dim in dims:
            owners = [(v, a) for v in self.values for a, d in enumerate(v.dims) if (d == dim).all()]
            if (dim == dim[0]).all():
                parts.append(self.ints([dim[0]]))
            elif owners:
                owner, axis = self.choice(owners)
                shape = self.op("Shape", [owner], [fixed(owner.rank)], np.int64)
                parts.append(self.op("Gather", [shape, self.ints([axis])], [fixed(1)]))
            else:
                parts.append(self.feed([fixed(1)], np.int64, lambda _, run, d=dim: [d[run]]))
        if not parts:
            return self.ints([])
        return replace(self.op("Concat", parts, [fixed(len(dims))], axis=0), exact=True)

    def grow(self, steps, length):
        while not self.values or (length and self.random() < 0.15):
            self._attempt(lambda g: g.feed([g.dim() for _ in range(g.choice([1, 2, 3, 3, 4, 4]))]))
        while length:
            length -= self._attempt(self.choice(steps))

    def _attempt(self, step):
        try:
            self.values.append(step(self))
        except Unsuited:
            return False
        return True

    def model(self):
        made = [v.name for v in self.values if v.name.startswith("v")]
        read = {name for node in self.nodes for name in node.input}
        outputs = [n for n in made if n not in read or n == made[-1] or self.random() < 0.1]
        return self._model_for(list(dict.fromkeys(outputs)))

    def _model_for(self, outputs):
        nodes, wanted = [], set(outputs)
        for node in reversed(self.nodes):
            if wanted.intersection(node.output):
                inner = [other for attribute in node.attribute for other in attribute.g.node]
                wanted.update(name for reader in (node, *inner) for name in reader.input)
                nodes.insert(0, node)
        constants = {name: x for name, x in self.constants.items() if name in wanted}
        runs = [{name: x for name, x in feeds.items() if name in wanted} for feeds in self.feeds]
        return model_of(nodes, runs[0], outputs, constants, 21, self.shapes), runs
