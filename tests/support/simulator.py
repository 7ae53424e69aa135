"""A device in NumPy that runs the shader IR, and fails at what a driver would let pass.

It takes any capabilities. Every access must lie inside its own tensor, memory starts poisoned, and
two invocations may share a word of shared memory only across a barrier.
"""

from dataclasses import replace

import numpy as np

from texelrt.backends.buffers import Parameters, weight_pieces, write_array, write_pieces
from texelrt.kernels.compute import ComputeTarget
from texelrt.plan import memory as placing
from texelrt.plan.flat import Reported
from texelrt.primitives import scalar
from texelrt.primitives.types import NUMPY
from texelrt.shader.ir import width

POISON = 0x7FFF7FFF  # NaN as a float and as two halves, and huge as an index
_NOBODY, _SEVERAL = -1, -2


class Simulator:
    """An engine. Put it in a session with `simulate`."""

    def __init__(self, capabilities, options):
        self.target = ComputeTarget(capabilities, not options.flags.shape_uniforms)
        self.stats, self.plans = options.stats, set()

    def compile(self, plan):
        pass

    def load(self, plan):
        return _Executable(plan, self.target.capabilities, self.stats)

    def trim(self):
        pass

    def close(self):
        pass


def simulate(session, capabilities):
    context = session._context
    context.engine.close()
    pairs = context.engine.target.capabilities.pairs_lines  # which depends on the model
    context.engine = Simulator(replace(capabilities, pairs_lines=pairs), context.options)
    return session


def _poisoned(size):
    return np.full(size // 4, POISON, np.uint32)


class _Executable:
    def __init__(self, plan, capabilities, stats):
        self.plan, self.capabilities, self.stats = plan, capabilities, stats
        self.alive_with = placing.alive_with(plan)
        tensors = [*plan.inputs, *plan.constants, *self.alive_with]
        self.parameters = Parameters(plan, tensors, capabilities.binding_bytes)

    def run(self, symbols, feeds, resident):
        plan, numbers = self.plan, self.parameters.evaluate(symbols)
        sizes = {tensor: numbers.sizes[at] for tensor, at in self.parameters.size_of.items()}
        words = {tensor: _poisoned(sizes[tensor]) for tensor in plan.inputs + plan.constants}
        for tensor, feed in zip(plan.inputs, feeds, strict=True):
            write_array(words[tensor].view(np.uint8), feed, feed.dtype)
        for tensor in plan.constants:
            write_pieces(words[tensor].view(np.uint8), weight_pieces(tensor))
        places = placing.arrange(sizes, self.alive_with, 2**31)
        blocks = list(map(_poisoned, placing.block_sizes(places.values())))
        words |= {t: blocks[p.block][p.offset // 4 :][: sizes[t] // 4] for t, p in places.items()}
        written = set()
        for at in _reordered(placing.barriers(plan, places)):
            step, status = plan.steps[at], np.zeros(4, np.uint32)
            for tensor in set(step.slots).intersection(places) - written:
                words[tensor][:] = POISON
                written.add(tensor)
            buffers = [status if t is None else words[t] for t in step.bound]
            uniforms = numbers.parameters[self.parameters.uniforms[at] // 4 :]
            grid = numbers.parameters[self.parameters.grids[at] // 4 :][:2].tolist()
            assert 0 < min(grid) <= max(grid) <= 65535, grid
            widening = 4 if self.capabilities.subgroups_vary else 1
            dispatch(step.shader, buffers, uniforms, grid, widening, self.capabilities.quads)
            if status[0]:
                raise Reported({at: int(status[0])})
        self.stats.dispatches += len(plan.steps)
        return [
            np.ndarray(shape, tensor.storage.dtype, words[tensor]).astype(tensor.dtype)
            for tensor, shape in zip(plan.outputs, numbers.shapes, strict=True)
        ]

    def close(self):
        pass


def _reordered(waits):
    """Steps with no barrier between them may run in any order, so run them backwards."""
    starts = [at for at, wait in enumerate(waits) if wait or not at]
    for start, stop in zip(starts, [*starts[1:], len(waits)], strict=True):
        yield from reversed(range(start, stop))


def dispatch(shader, buffers, uniforms, grid, widening=1, quads=None):
    """Subgroups are `widening` times as large as the shader counts on."""
    with np.errstate(all="ignore"):
        run = _Dispatch(shader, buffers, uniforms, grid, widening, quads)
        try:
            run.block(shader.body, np.ones(run.count, bool))
        except AssertionError as error:
            raise AssertionError(f"{error}, in {shader.key}") from error


def _note_use(writers, readers, who, places, writes):
    for users in (writers, readers) if writes else (writers,):
        assert ((users[places] == _NOBODY) | (users[places] == who)).all(), "a missing barrier"
    users = writers if writes else readers
    before = users[places]
    users[places] = who
    shared = (users[places] != who) | ((before != _NOBODY) & (before != who))
    users[places[shared]] = _SEVERAL


class _Dispatch:
    """All invocations in lockstep: a value is an array with one row for each."""

    def __init__(self, shader, buffers, uniforms, grid, widening, quads):
        self.shader, self.uniforms, self.values, self.quads = shader, uniforms, {}, quads
        self.count = grid[0] * grid[1] * shader.workgroup
        self.me = np.arange(self.count, dtype=np.int32)
        self.group, local = np.divmod(self.me, shader.workgroup)
        size = (shader.subgroup or 1) * widening
        subgroup, lane = np.divmod(local, size)
        self.builtins = {
            "group_x": self.group % grid[0],
            "group_y": self.group // grid[0],
            "groups_x": np.full(self.count, grid[0], np.int32),
            "local_index": local,
            "subgroup": subgroup,
            "subgroup_size": np.full(self.count, size, np.int32),
            "lane": lane,
        }
        self.memory, self.lengths = dict(zip(shader.bindings, buffers, strict=True)), {}
        # Who has used each word since a barrier: which invocation, and which subgroup.
        self.writers, self.readers = {}, {}
        for memory in shader.variables:
            if memory.space == "shared":
                self.lengths[memory] = memory.length * width(memory.type)
                size = self.lengths[memory] * grid[0] * grid[1]
                self.memory[memory] = _poisoned(4 * size)
                self.writers[memory], self.readers[memory] = np.full(
                    (2, 2, size), _NOBODY, np.int32
                )

    def block(self, body, live):
        for value in body:
            args = [self.values[arg] for arg in value.args]
            method = getattr(self, f"_{value.op}", self.arithmetic)
            self.values[value] = method(value, live, *args)

    def arithmetic(self, value, live, *args):
        if value.type.startswith("matrix"):
            return scalar.OPERATIONS[value.op](*args)
        if value.op in ("shl", "shr"):
            args = args[0], args[1] & 31
        if value.op in ("min", "max") and value.type == "f32":
            return (np.fmin if value.op == "min" else np.fmax)(*args)  # as drivers may
        return scalar.compute(value.op, value.type, args)

    def _const(self, value, live):
        bits = np.array(value.data, np.uint32 if value.type == "f32" else NUMPY[value.type])
        return np.broadcast_to(bits.view(NUMPY[value.type]), self.count)

    def _uniform(self, value, live):
        return np.broadcast_to(self.uniforms[value.data], self.count)

    def _builtin(self, value, live):
        return self.builtins[value.data]

    def _select(self, value, live, condition, a, b):
        return np.where(condition if a.ndim == 1 else condition[:, None], a, b)

    def _udiv(self, value, live, a, b):
        return (a.view(np.uint32) // b.view(np.uint32)).view(a.dtype)

    def _urem(self, value, live, a, b):
        return (a.view(np.uint32) % b.view(np.uint32)).view(a.dtype)

    def _vector(self, value, live, *parts):
        return np.stack(parts, axis=1)

    def _extract(self, value, live, vector):
        if value.args[0].type.startswith("matrix"):
            places = self.layout(value.args[0].type)[value.data]
            return vector.reshape(len(vector), -1)[:, places].ravel()
        return vector[:, value.data]

    def layout(self, type):
        """Where each component of each lane lies in a matrix. A driver may choose any order."""
        _, use, rows, columns = type.split(":")
        if not self.quads:
            places = np.random.default_rng(0).permutation(int(rows) * int(columns))
            return places.reshape(-1, self.shader.subgroup)
        lane, pair = np.arange(32), np.repeat(getattr(self.quads, use), 2)[:, None]
        line = lane // 4 + pair // 2 * 8
        place = lane % 4 * 2 + pair % 2 * 8 + np.arange(8)[:, None] % 2
        return place * 16 + line if use == "b" else line * 16 + place

    def _matrix_of(self, value, live, *components):
        matrix = self._matrix_zero(value, live)
        for places, component in zip(self.layout(value.type), components, strict=True):
            matrix.reshape(len(matrix), -1)[:, places] = component.reshape(len(matrix), -1)
        return matrix

    def _matrix_of_words(self, value, live, *words):
        halves = np.stack(words, axis=1).view(np.float16)
        return self._matrix_of(value, live, *halves.T).astype(np.float16)

    def _matrix_length(self, value, live, matrix):
        return np.full(self.count, matrix[0].size // self.shader.subgroup, np.int32)

    def _matrix_halves(self, value, live, matrix):
        return matrix.astype(np.float16)

    def _any(self, value, live, test):
        self.together(live, self.shader.subgroup)
        return test.reshape(-1, self.shader.subgroup).any(axis=1).repeat(self.shader.subgroup)

    def _exp(self, value, live, x):
        return np.exp(np.where(np.isnan(x), 0, x))  # no spec says that it passes NaN on

    def _pack_half(self, value, live, low, high):
        halves = np.stack([low, high], axis=1).astype(np.float16)
        halves[np.isinf(halves)] = np.nan  # WGSL leaves it open, and SwiftShader gives this
        return halves.view(np.uint32)[:, 0]

    def _unpack_half(self, value, live, word):
        return word.copy()[:, None].view(np.float16).astype(np.float32)

    def _if(self, value, live, condition):
        if (live & condition).any():
            self.block(value.body, live & condition)

    def _loop(self, value, live, counter, stop, step):
        while (live := live & (counter < stop)).any():
            self.values[value] = counter
            self.block(value.body, live)
            counter = counter + step

    def together(self, live, size):
        groups = live.reshape(-1, size)
        assert (groups == groups[:, :1]).all(), "only some invocations reach a shared step"
        return groups[:, 0]

    def _barrier(self, value, live):
        groups = self.together(live, self.shader.workgroup)
        for users in (*self.writers.values(), *self.readers.values()):
            users.reshape(2, len(groups), -1)[:, groups] = _NOBODY

    def _subgroup_barrier(self, value, live):
        subgroups = np.flatnonzero(self.together(live, self.shader.subgroup))
        for users in (*self.writers.values(), *self.readers.values()):
            users[0, np.isin(users[1], subgroups)] = _NOBODY

    def _shuffle_xor(self, value, live, word):
        assert value.data < self.shader.subgroup
        self.together(live, self.shader.subgroup)
        return word[self.me ^ value.data]

    def reach(self, memory, who, places, writes):
        """Checks the words that some invocations touch, a row each, and gives their addresses."""
        length = self.lengths.get(memory, len(self.memory[memory]))
        assert ((places >= 0) & (places < length)).all(), f"an access outside {memory.name}"
        assert memory.writable or not writes
        if memory.space != "shared":
            return places
        places, who = places + self.group[who, None] * length, who[:, None]
        for level, user in enumerate([who, who // (self.shader.subgroup or 1)]):
            _note_use(
                self.writers[memory][level], self.readers[memory][level], user, places, writes
            )
        return places

    def words(self, memory, live, index, count, writes):
        places = index[live, None].astype(np.int64) * count + np.arange(count)
        return self.reach(memory, self.me[live], places, writes)

    def _load(self, value, live, index=None):
        if index is None:
            return self.memory[value.data]
        count = width(value.type)
        loaded = np.full((self.count, count), POISON, np.uint32)
        loaded[live] = self.memory[value.data][self.words(value.data, live, index, count, False)]
        return (loaded if count > 1 else loaded[:, 0]).view(NUMPY[value.type[:3]])

    def _store(self, value, live, *args):
        memory, new = value.data, args[-1]
        if memory.space == "local":
            mask = live[:: self.count // len(new)].reshape(-1, *[1] * (new.ndim - 1))
            self.memory[memory] = np.where(mask, new, self.memory.get(memory, new))
            return
        rows = new.reshape(self.count, -1)[live].view(np.uint32)
        self.memory[memory][self.words(memory, live, args[0], rows.shape[1], True)] = rows

    def _store_word(self, value, live, index, component, word):
        places = self.words(value.data, live, 4 * index + component, 1, True)
        self.memory[value.data][places[:, 0]] = word[live]

    def _atomic_max(self, value, live, index, word):
        places = self.words(value.data, live, index, 1, True)
        np.maximum.at(self.memory[value.data], places[:, 0], word[live])

    def matrix_words(self, memory, live, index, stride, lines, each, writes):
        size = self.shader.subgroup
        active = self.together(live, size)
        assert (index.reshape(-1, size) == index[::size, None])[active].all()
        who = self.me[::size][active]
        starts = (index[who, None] + stride[who, None] * np.arange(lines)) * width(memory.type)
        places = (starts[..., None] + np.arange(each)).reshape(len(who), -1)
        return active, self.reach(memory, who, places, writes)

    def _matrix_zero(self, value, live):
        shape = map(int, value.type.split(":")[2:])
        return np.zeros((self.count // self.shader.subgroup, *shape), np.float32)

    def _matrix_load(self, value, live, index, stride):
        (memory, by_columns), result = value.data, self._matrix_zero(value, live)
        lines = result.swapaxes(1, 2) if by_columns else result
        count, length = lines.shape[1:]
        dtype = np.dtype(np.float32 if value.type.startswith("matrix:sum") else np.float16)
        each = length * dtype.itemsize // 4
        active, places = self.matrix_words(memory, live, index, stride, count, each, False)
        lines[active] = self.memory[memory][places].view(dtype).reshape(-1, count, length)
        return result

    def _matrix_multiply_add(self, value, live, a, b, total):
        return a.astype(np.float32) @ b.astype(np.float32) + total

    def _matrix_store(self, value, live, index, stride, matrix):
        memory, by_columns = value.data
        lines = np.ascontiguousarray(matrix.swapaxes(1, 2) if by_columns else matrix)
        count, each = lines.shape[1], lines[0, 0].nbytes // 4
        active, places = self.matrix_words(memory, live, index, stride, count, each, True)
        self.memory[memory][places] = lines[active].reshape(len(places), -1).view(np.uint32)
