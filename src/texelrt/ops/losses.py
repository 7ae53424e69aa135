"""Classification losses."""

from __future__ import annotations

import operator

from texelrt.errors import InputError
from texelrt.ops.checks import check_rank, one_of
from texelrt.ops.norms import log_softmax
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives import functions as fn
from texelrt.primitives.compose import checked_index, elementwise, retyped, show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, tensor
from texelrt.primitives.types import FLOAT32
from texelrt.sizes.index import Index


@op("NegativeLogLikelihoodLoss", word="loss")
def likelihood_loss(call: Call, x: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    check_rank(x, "the input", 2)
    reduction = one_of(call, "reduction", "mean", "none", "sum")
    classes, ignored = x.shape[1], call.attribute("ignore_index", None)
    if labels.shape != (x.shape[0], *x.shape[2:]):
        raise InputError(f"the labels, {show(labels.shape)}, do not suit {show(x.shape)}")
    if weights is not None and weights.shape != (classes,):
        raise InputError(f"the weights, {show(weights.shape)}, do not suit {show(x.shape)}")

    def counts(label: Expr) -> Expr:
        return ex.TRUE if ignored is None else label.cast("i64").ne(ignored)

    def loss(*at: Index) -> Expr:
        label = checked_index(labels[at], classes)
        return ex.masked(counts(labels[at]), -x[(at[0], label, *at[1:])], 0.0)

    def share(label: Expr) -> Expr:
        weight = 1.0 if weights is None else weights[checked_index(label, classes)]
        return ex.masked(counts(label), weight, 0.0)

    shares = elementwise(share, labels, dtype=FLOAT32)
    result = elementwise(operator.mul, tensor(labels.shape, FLOAT32, loss), shares)
    if reduction != "none":
        result = compose.reduce("add", result, range(labels.rank), keep=False)
    if reduction == "mean":
        total = compose.reduce("add", shares, range(labels.rank), keep=False)
        result = elementwise(fn.divide, result, total)
    return retyped(result, x.dtype)


@op("SoftmaxCrossEntropyLoss", word="loss")
def cross_entropy_loss(
    call: Call, scores: Tensor, labels: Tensor, weights: Tensor | None = None
) -> list[Tensor]:
    check_rank(scores, "the scores", 2)
    logarithms = log_softmax(scores, [1])
    return [likelihood_loss(call, logarithms, labels, weights), logarithms]
