"""`dot`, `outer`, `tensordot` and `einsum`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod, sqrt
from typing import Any, TypeAlias

import numpy as np

from runnext.ops import products, shapes
from runnext.ops.builders import host_op, on_gpus
from runnext.ops.costs import per_element, product_cost
from runnext.ops.gpu.arrays import as_array
from runnext.ops.gpu.contracting import contract
from runnext.ops.op import Dims
from runnext.ops.shapes import Params
from runnext.ops.spec import Shape, merge_shapes

# A letter, or for an axis under the ellipsis its place from the right.
Labels: TypeAlias = tuple[str | int, ...]


def _contraction_cost(inputs: Sequence[Dims], result: Dims) -> float:
    """Each axis is in two of the three arrays, so their sizes give the multiply-adds."""
    sizes = [prod(inputs[0]), prod(inputs[1]), prod(result)]
    return 0.1e-9 * sqrt(prod(sizes)) + 0.5e-9 * sum(sizes)


def _summed_axes(axes: Any) -> tuple[Dims, Dims]:
    if type(axes) is not tuple:
        axes = (tuple(range(-axes, 0)), tuple(range(axes)))
    ours, theirs = (x if type(x) is tuple else (x,) for x in axes)
    return ours, theirs


def _tensordot_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    left, right = inputs
    if left is None or right is None:
        return None
    ours, theirs = _summed_axes(params.get("axes", 2))
    try:
        merge_shapes(tuple(left[x] for x in ours), tuple(right[x] for x in theirs))
    except ValueError:
        raise ValueError(f"the axes to sum over differ: {shapes.listed(inputs)}") from None
    return tuple(
        size
        for shape, summed in ((left, ours), (right, theirs))
        for axis, size in enumerate(shape)
        if axis not in summed and axis - len(shape) not in summed
    )


def _dot_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    if () in inputs:
        return shapes.broadcast(inputs)
    return _tensordot_shape(inputs, {"axes": (-1, -min(len(inputs[1] or ()), 2))})


def _tensordot_on_gpu(xp: Any, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(xp, a), as_array(xp, b)
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for ours, theirs in zip(*_summed_axes(axes), strict=True):
        right[theirs] = left[ours]
    wanted = [label for label in (*left, *right) if (label in left) != (label in right)]
    return contract(xp, [a, b], [left, right], wanted)


def _dot_on_gpu(xp: Any, a: Any, b: Any) -> Any:
    a, b = as_array(xp, a), as_array(xp, b)
    if a.dtype == b.dtype and a.dtype.char in "fdFD" and {a.ndim, b.ndim} <= {1, 2}:
        return xp.dot(a, b)
    return _tensordot_on_gpu(xp, a, b, (-1, -min(b.ndim, 2)) if a.ndim and b.ndim else 0)


def _outer_on_gpu(xp: Any, *operands: Any) -> Any:
    arrays = [as_array(xp, x) for x in operands]
    return contract(xp, [x.reshape((x.size,)) for x in arrays], ["i", "j"], "ij")


DOT = on_gpus(host_op(np.dot, _dot_shape, _contraction_cost, profile="product"), _dot_on_gpu)
MATRIX_DOT = replace(DOT, cost=product_cost, routine=partial(products.routine, "dot"))


@lru_cache(maxsize=1024)
def einsum_labels(subscripts: str, ranks: tuple[int, ...]) -> tuple[list[Labels], Labels]:
    """Those of each operand's axes, and of the result's."""
    np.einsum(subscripts, *[np.zeros((1,) * rank) for rank in ranks])  # for its errors

    def spelt_out(term: str, rank: int) -> Labels:
        before, _, after = term.partition("...")
        return (*before, *range(len(before + after) - rank, 0), *after)

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = list(map(spelt_out, left.split(","), ranks))
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in counts.items() if type(x) is str and n == 1))
    hidden = sum(type(label) is int for label in counts)
    return terms, spelt_out(right, len(right.replace("...", "")) + hidden)


def einsum_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    ranked = [shape for shape in inputs if shape is not None]
    if len(ranked) < len(inputs):
        return None
    terms, wanted = einsum_labels(params["subscripts"], tuple(map(len, ranked)))
    sizes: dict[str | int, Any] = {}
    try:
        for term, shape in zip(terms, ranked, strict=True):
            own: dict[str | int, Shape] = {}
            for label, size in zip(term, shape, strict=True):  # a diagonal does not broadcast
                own[label] = merge_shapes(own.get(label), (size,))
            for label, dims in own.items():
                sizes[label] = shapes.broadcast([sizes.get(label, ()), dims])
    except ValueError:
        raise ValueError(f"{params['subscripts']!r} does not fit {shapes.listed(inputs)}") from None
    return tuple(sizes[label][0] for label in wanted)


def _einsum_cost(inputs: Sequence[Dims], result: Dims) -> float:
    """As if each further operand brought one more of the longest axis to loop over."""
    longest = max((size for dims in inputs for size in dims), default=1)
    return per_element(1)(inputs, result) * float(longest) ** min(len(inputs) - 1, 4)


def einsum(*arrays: Any, subscripts: str, **params: Any) -> Any:
    return np.einsum(subscripts, *arrays, **params)


def _einsum_on_gpu(xp: Any, *operands: Any, subscripts: str, **params: Any) -> Any:
    arrays = [as_array(xp, x) for x in operands]
    terms, wanted = einsum_labels(subscripts, tuple(x.ndim for x in arrays))
    return contract(xp, arrays, terms, wanted, params.get("dtype"))


_EINSUM_ON_HOST = host_op(
    einsum,
    einsum_shape,
    _einsum_cost,
    "subscripts dtype order casting optimize",
    profile="product",
)
EINSUM = on_gpus(_EINSUM_ON_HOST, _einsum_on_gpu)
OPTIMIZED_EINSUM = replace(_EINSUM_ON_HOST, orders_by_size=True)


TENSORDOT = on_gpus(
    host_op(np.tensordot, _tensordot_shape, _contraction_cost, "axes", profile="product"),
    _tensordot_on_gpu,
)
OUTER = on_gpus(
    host_op(np.outer, lambda inputs, _: tuple(map(shapes.size_of, inputs)), per_element(1)),
    _outer_on_gpu,
)
