"""Sums of products over labelled axes, as `matmul` on one pair of operands after another."""

from collections.abc import Hashable, Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

import numpy as np

from runnext.ops.gpu.arrays import cast, filled


class _Term(NamedTuple):
    array: Any
    labels: list[Hashable]  # distinct, and none for an axis of one element


def contract(
    xp: Any,
    arrays: Sequence[Any],
    labels: Sequence[Sequence[Hashable]],
    wanted: Sequence[Hashable],
    dtype: Any = None,
) -> Any:
    """What `einsum` gives. Axes of one element broadcast."""
    dtype = np.result_type(*[x.dtype for x in arrays]) if dtype is None else np.dtype(dtype)
    sizes: dict[Hashable, int] = {}
    for array, own in zip(arrays, labels, strict=True):
        sizes |= {x: size for x, size in zip(own, array.shape, strict=True) if size != 1}
    shape = tuple(sizes.get(label, 1) for label in wanted)
    if 0 in sizes.values():
        return filled(xp, shape, dtype, 0)
    # Integers wrap round alike in any width, and NumPy too sums halves as singles.
    working = np.dtype(np.int64) if dtype.kind in "biu" else np.promote_types(dtype, np.float32)
    terms = [
        _simplified(cast(cast(array, dtype), working), own)
        for array, own in zip(arrays, labels, strict=True)
    ]
    while len(terms) > 1:
        left, right = sorted(_cheapest_pair(terms, wanted, sizes))
        second, first = terms.pop(right), terms.pop(left)
        product = _multiplied(xp, first, second, _needed(terms, wanted), sizes)
        if dtype.kind == "b":  # or a count could wrap round to zero
            product = product._replace(array=cast(product.array != 0, working))
        terms.append(product)
    result = _summed(terms[0], set(wanted))
    ordered = _in_order(result, [x for x in wanted if x in sizes])
    is_operand = len(arrays) == 1 and result is terms[0]
    return (ordered.astype(dtype) if is_operand else cast(ordered, dtype)).reshape(shape)


def _simplified(array: Any, labels: Sequence[Hashable]) -> _Term:
    kept = [label for label, size in zip(labels, array.shape, strict=True) if size != 1]
    array = array.reshape(tuple(size for size in array.shape if size != 1))
    for label in dict.fromkeys(kept):
        while kept.count(label) > 1:
            first = kept.index(label)
            second = kept.index(label, first + 1)
            array = array.diagonal(0, first, second)
            kept = [*(x for axis, x in enumerate(kept) if axis not in (first, second)), label]
    return _Term(array, kept)


def _needed(others: Sequence[_Term], wanted: Sequence[Hashable]) -> set[Hashable]:
    return {*wanted, *(label for term in others for label in term.labels)}


def _cheapest_pair(
    terms: list[_Term], wanted: Sequence[Hashable], sizes: dict[Hashable, int]
) -> tuple[int, int]:
    """The one whose product takes the least memory."""

    def size_of(pair: tuple[int, int]) -> int:
        needed = _needed([x for index, x in enumerate(terms) if index not in pair], wanted)
        return prod(sizes[x] for x in needed & {*terms[pair[0]].labels, *terms[pair[1]].labels})

    return min(combinations(range(len(terms)), 2), key=size_of)


def _summed(term: _Term, needed: set[Hashable]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in needed)
    if not axes:
        return term
    return _Term(term.array.sum(axis=axes), [label for label in term.labels if label in needed])


def _in_order(term: _Term, labels: Sequence[Hashable]) -> Any:
    return term.array.transpose(tuple(map(term.labels.index, labels)))


def _multiplied(
    xp: Any, first: _Term, second: _Term, needed: set[Hashable], sizes: dict[Hashable, int]
) -> _Term:
    first = _summed(first, needed | set(second.labels))
    second = _summed(second, needed | set(first.labels))
    batch = [x for x in first.labels if x in second.labels and x in needed]
    inner = [x for x in first.labels if x in second.labels and x not in needed]
    rows = [x for x in first.labels if x not in second.labels]
    columns = [x for x in second.labels if x not in first.labels]

    def grouped(term: _Term, *groups: list[Hashable]) -> Any:
        groups = (batch, *groups) if batch else groups
        shape = tuple(prod(sizes[x] for x in group) for group in groups)
        return _in_order(term, [x for group in groups for x in group]).reshape(shape)

    if not inner:
        product = grouped(first, rows, []) * grouped(second, [], columns)
    elif not rows and not columns:  # cuBLAS is slow on a batch of 1 by 1 results
        product = (grouped(first, inner) * grouped(second, inner)).sum(axis=-1)
    else:
        product = xp.matmul(grouped(first, rows, inner), grouped(second, inner, columns))
    labels = [*batch, *rows, *columns]
    return _Term(product.reshape(tuple(sizes[x] for x in labels)), labels)
