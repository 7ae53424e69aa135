"""NonMaxSuppression.

A box is kept if no better box that is kept overlaps it. Rounds apply that rule to all boxes at once
until nothing changes, which gives just what the greedy loop does. Each round is exact within a word
of 32 boxes, so it settles at least one more word; real detections need only a few rounds.

The first attempt looks at the best boxes only. The device says whether that was enough.
"""

from __future__ import annotations

from collections.abc import Callable

from texelrt.errors import InputError
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import agree, reduce, reshape, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.scans import last_of, places_of, tally
from texelrt.primitives.sorting import argsort
from texelrt.primitives.tensor import Tensor, constant, tensor
from texelrt.primitives.types import BOOL, FLOAT32, INT32, INT64, NUMPY
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div

_WORD, _BITS = 32, NUMPY["u32"]
_FIRST_BOXES, _FIRST_ROUNDS = 1024, 12
_MOST_STORED_WORDS = 2**22  # of overlaps, which GL's smallest texture holds; more are recomputed
_UNSETTLED, _TOO_FEW = -1, -2


@op("NonMaxSuppression")
def non_max_suppression(
    call: Call,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    floor: Tensor | None = None,
) -> Tensor:
    if (boxes.rank, scores.rank) != (3, 3) or boxes.shape[2] != 4:
        raise InputError(f"the boxes are {show(boxes.shape)} and the scores {show(scores.shape)}")
    agree(boxes.shape[0], scores.shape[0], "the batches of boxes and of scores")
    total = agree(boxes.shape[1], scores.shape[2], "the counts of boxes and of scores")
    wanted = min(call.dims(reshape(most, []))[0], total) if most else 0
    if wanted <= 0 or scores.empty:
        return tensor([0, 3], INT64, lambda *at: ex.const(0, "i64"))
    length, rounds = min(total, _FIRST_BOXES if wanted <= _FIRST_BOXES else total), _FIRST_ROUNDS
    while True:
        attempt = _Attempt(call, boxes, scores, length, overlap, floor)
        tallies, verdict = attempt.choose(wanted, rounds)
        count = call.count(verdict)
        if count >= 0:
            return attempt.rows(places_of(tallies, count))
        if count == _UNSETTLED:
            rounds *= 3
        else:
            length = min(total, 4 * length)


class _Attempt:
    """The `length` best boxes of each line, which is one class of one image."""

    def __init__(
        self,
        call: Call,
        boxes: Tensor,
        scores: Tensor,
        length: Dim,
        overlap: Tensor | None,
        floor: Tensor | None,
    ) -> None:
        batches, self.classes, self.total = scores.shape
        self.lines = batches * self.classes
        self.length, self.words = length, ceil_div(length, _WORD)
        flat = reshape(scores, [self.lines, self.total])
        lowest = None if floor is None else reshape(floor, [])[()]

        def passes(line: Index, box: Index) -> Expr:
            score = flat[line, box]
            return ex.TRUE if lowest is None else ~fn.is_nan(score) & (score > lowest)

        ranked = tensor(
            flat.shape, FLOAT32, lambda *at: ex.select(passes(*at), flat[at], -float("inf"))
        )
        self.order = argsort(ranked, length, descending=True)
        self.allowed = tensor(self.order.shape, BOOL, lambda n, i: passes(n, self._box(n, i)))
        self.corners = self._corners(boxes, bool(call.attribute("center_point_box", 0)))
        self.most_overlap = reshape(overlap or constant(0, FLOAT32), [])[()]
        self.overlaps: Callable[[Index, Index, Index], Expr] = self._overlaps
        if self.lines * length * self.words <= _MOST_STORED_WORDS:
            stored = tensor([self.lines, self.words, length], _BITS, self._overlaps)
            self.overlaps = lambda *at: stored[at]

    def _box(self, line: Index, i: Index) -> Index:
        return ex.lookup(self.order[line, i], self.total)

    def _corners(self, boxes: Tensor, centred: bool) -> Tensor:
        """The two least coordinates, and then the two greatest."""

        def element(line: Index, i: Index, side: Index) -> Expr:
            a, b = (boxes[line // self.classes, self._box(line, i), side % 2 + k] for k in (0, 2))
            low, high = (a - b / 2, a + b / 2) if centred else (fn.minimum(a, b), fn.maximum(a, b))
            return ex.select(ex.less(side, 2), low, high)

        return tensor([self.lines, self.length, 4], FLOAT32, element)

    def _overlap(self, line: Index, i: Index, j: Index) -> Expr:
        a, b = ([self.corners[line, box, side] for side in range(4)] for box in (i, j))
        x, y = (ex.apply("min", a[k + 2], b[k + 2]) - ex.apply("max", a[k], b[k]) for k in (0, 1))
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - x * y
        # A GPU's quotient may be a little off, so the product too must say that this is no tie.
        over = (x * y / union > self.most_overlap) & (x * y > self.most_overlap * union)
        return (x > 0) & (y > 0) & over

    def _overlaps(self, line: Index, word: Index, i: Index) -> Expr:
        """A bit for each better box of a word that overlaps this one."""

        def step(bit: Index, bits: Expr) -> Expr:
            return ex.select(self._overlap(line, i, word * _WORD + bit), bits | _bit(bit), bits)

        return ex.fold(_WORD, ex.const(0, "u32"), step, ex.index_value(i - word * _WORD))

    def _round(self, before: Tensor | None) -> Tensor:
        """A bit for each box that is kept, if those of earlier words are as `before` says."""

        def is_free(line: Index, i: Index) -> Expr:
            def step(word: Index, free: Expr) -> Expr:
                assert before is not None
                return free & (self.overlaps(line, word, i) & before[line, word]).eq(0)

            return ex.fold(self.words, self.allowed[line, i], step, ex.index_value(i // _WORD))

        free = tensor(self.order.shape, BOOL, is_free) if before else self.allowed

        def kept(line: Index, word: Index) -> Expr:
            def step(bit: Index, bits: Expr) -> Expr:
                i = word * _WORD + bit
                stays = free[line, i] & (self.overlaps(line, word, i) & bits).eq(0)
                return ex.select(stays, bits | _bit(bit), bits)

            count = ex.index_value(self.length - word * _WORD)
            return ex.fold(_WORD, ex.const(0, "u32"), step, count)

        return tensor([self.lines, self.words], _BITS, kept)

    def choose(self, wanted: Dim, rounds: int) -> tuple[Tensor, Tensor]:
        """The tally of the chosen boxes over all lines; and their count, or why it is not known."""
        before = kept = self._round(None)
        done = 1
        while done < rounds and done < self.words:
            before, kept, done = kept, self._round(kept), done + 1
        flags = tensor(
            self.order.shape, BOOL, lambda n, i: (kept[n, i // _WORD] & _bit(i % _WORD)).ne(0)
        )
        ranks = tally(flags)
        chosen = tensor(flags.shape, BOOL, lambda *at: flags[at] & (ranks[at] <= wanted))
        tallies = tally(reshape(chosen, [chosen.size]))
        verdict, last = last_of(tallies), self.length - 1
        if self.length < self.total:
            short = tensor(
                [self.lines], BOOL, lambda n: self.allowed[n, last] & (ranks[n, last] < wanted)
            )
            verdict = _unless(short, _TOO_FEW, verdict)
        if done < self.words:
            changed = tensor(kept.shape, BOOL, lambda *at: kept[at].ne(before[at]))
            verdict = _unless(changed, _UNSETTLED, verdict)
        return tallies, verdict

    def rows(self, places: Tensor) -> Tensor:
        """The image, the class and the box of each choice."""

        def element(k: Index, column: Index) -> Expr:
            place = ex.lookup(places[k], self.lines * self.length)
            line = place // self.length
            where = ex.select(ex.less(column, 1), line // self.classes, line % self.classes)
            box = self.order[line, place % self.length]
            return ex.select(ex.less(column, 2), where, box).cast("i64")

        return tensor([places.size, 3], INT64, element)


def _bit(index: Index) -> Expr:
    return ex.const(1, "u32") << index


def _unless(flags: Tensor, code: int, value: Tensor) -> Tensor:
    found = reduce("or", flags, range(flags.rank), keep=False)
    return tensor((), INT32, lambda: ex.select(found[()], code, value[()]))
