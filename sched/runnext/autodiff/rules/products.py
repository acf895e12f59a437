"""Gradients of products: `matmul`, `einsum` and their relatives."""

from collections.abc import Sequence
from math import prod
from string import ascii_letters
from typing import Any

import numpy as np

from runnext.autodiff.rules.rule import OpCall, Rules, as_array
from runnext.ops.contractions import Labels, einsum_labels


def _as_matrices(grad: Any, call: OpCall) -> Any:
    """With the axis that each vector lacks."""
    left, right = call.shapes
    grad = grad[..., None] if len(right) == 1 else grad
    return grad[..., None, :] if len(left) == 1 else grad


def _left(grad: Any, b: Any, call: OpCall) -> Any:
    return _as_matrices(grad, call) @ (b[None] if b.ndim == 1 else b.mT)


def _right(grad: Any, a: Any, call: OpCall) -> Any:
    grad, a = _as_matrices(grad, call), a[None] if a.ndim == 1 else a
    if len(call.shape) <= 2:  # one product over all rows, and not one for each matrix of a batch
        rows = prod(a.shape[:-1])
        return (a.reshape(rows, a.shape[-1]).T @ grad.reshape(rows, grad.shape[-1])).reshape(
            call.shape
        )
    return a.mT @ grad


def _contracted(
    grad: Any, others: list[Any], call: OpCall, terms: Sequence[Labels], out: Labels
) -> Any:
    """For any sum of products, with a label for each axis."""
    own = terms[call.position]
    given = [out, *terms[: call.position], *terms[call.position + 1 :]]
    letters = dict(
        zip(dict.fromkeys(x for term in terms for x in term), ascii_letters, strict=False)
    )

    def spelt(labels: Any) -> str:
        return "".join(map(letters.__getitem__, labels))

    distinct = list(dict.fromkeys(own))
    shared = [label for label in distinct if any(label in term for term in given)]
    formula = f"{','.join(map(spelt, given))}->{spelt(shared)}"
    if others:
        result = as_array(np.einsum(formula, grad, *others, optimize=True, order="C"))
    else:
        result = grad.transpose([*map(out.index, shared)])
    result = result[(*[slice(None) if label in shared else None for label in distinct], ...)]
    if len(distinct) == len(own):
        return result
    sizes = [max(call.shape[own.index(x)], result.shape[distinct.index(x)]) for x in own]
    spread = np.zeros_like(result, shape=sizes)
    np.einsum(f"{spelt(own)}->{spelt(distinct)}", spread)[...] = result
    return spread


def _einsum(grad: Any, others: list[Any], call: OpCall) -> Any:
    labels = einsum_labels(call.params["subscripts"], tuple(map(len, call.shapes)))
    return _contracted(grad, others, call, *labels)


def _over_axes(grad: Any, others: list[Any], call: OpCall, ours: Any, theirs: Any) -> Any:
    left, right = map(len, call.shapes)
    first, second = list(range(left)), list(range(left, left + right))
    for axis, partner in zip(ours, theirs, strict=True):
        second[partner] = first[axis]
    kept = tuple(label for label in first + second if (label in first) != (label in second))
    return _contracted(grad, others, call, [tuple(first), tuple(second)], kept)


def _tensordot(grad: Any, others: list[Any], call: OpCall) -> Any:
    axes = call.params.get("axes", 2)
    if type(axes) is not tuple:
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    return _over_axes(grad, others, call, *(x if type(x) is tuple else (x,) for x in axes))


def _dot(grad: Any, others: list[Any], call: OpCall) -> Any:
    left, right = map(len, call.shapes)
    if not left or not right:
        return grad * others[0]
    if right <= 2:
        return (_right if call.position else _left)(grad, others[0], call)
    return _over_axes(grad, others, call, [-1], [-2])


RULES: Rules = {
    "matmul": (_left, _right),
    "dot": _dot,
    "tensordot": _tensordot,
    "einsum": _einsum,
    "outer": (
        lambda grad, b, call: (grad @ np.ravel(b)).reshape(call.shape),
        lambda grad, a, call: (np.ravel(a) @ grad).reshape(call.shape),
    ),
    "vecdot": lambda grad, others: grad[..., None] * others[0],
    "matvec": (
        lambda grad, b: grad[..., None] * b[..., None, :],
        lambda grad, a: (grad[..., None, :] @ a)[..., 0, :],
    ),
    "vecmat": (
        lambda grad, b: (b @ grad[..., None])[..., 0],
        lambda grad, a: a[..., None] * grad[..., None, :],
    ),
}
