"""Ops that call BLAS on the host: single-threaded, and large products in pieces across the workers.

The pieces follow from the shapes alone, so rounding does not depend on the number of workers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, product
from math import isqrt, prod
from typing import Any

import numpy as np

from runnext.core.lowlevel import Scheduler, on_one_thread
from runnext.memory.layout import Array, address
from runnext.ops.float_errors import own_errstate
from runnext.ops.op import run_kernel
from runnext.ops.pieces import Piece, run_serially
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.runtime.parallel_for import run_in_parallel

# Up to both of these, in elements and in multiply-adds, OpenBLAS uses one thread by itself.
_SMALL_OPERAND = 8192
SMALL_PRODUCT = 1 << 18
_COMPLEX_WEIGHT = 32  # it takes to more threads far sooner for complex numbers
# The pieces are the square root of the multiply-adds over this: 2 for 512³, and 32 for 4096³.
_GRAIN = 1 << 25
_VECTOR_WEIGHT = 64  # a matrix times a vector waits on memory, as it uses each element once
_TALL = 8  # an inner axis this many times the outer ones is the one to cut
PLAIN_PRODUCTS = frozenset({"matmul", "dot", "vecdot", "matvec", "vecmat"})


def run_product(scheduler: Scheduler, bound: BoundOp, values: Sequence[Any]) -> Any:
    """As `run_kernel` does, for an op whose profile is "product"."""
    name, count = bound.op.name, len(bound.inputs)
    inputs, outs = values[:count], values[count:]
    whole = partial(run_kernel, bound.op, np, inputs, bound.params, outs)
    if name not in PLAIN_PRODUCTS or (name == "dot" and not {*map(np.ndim, inputs)} <= {1, 2}):
        return _pinned(scheduler, whole)
    a, b = inputs
    weight = _COMPLEX_WEIGHT if "c" in (a.dtype.kind, b.dtype.kind) else 1
    if (
        weight * max(a.size, b.size) <= _SMALL_OPERAND
        and weight * _per_matrix(a, b) <= SMALL_PRODUCT
    ):
        return whole()
    if name not in ("matmul", "dot") or bound.params or _work(a, b) < 4 * _GRAIN:
        return _pinned(scheduler, whole)
    if a.ndim == 1:
        a, b = b.T, a
    # NumPy has the message for shapes that do not fit, and only `dot` takes time spans.
    if a.shape[-1] != b.shape[-2:][0] or not {a.dtype.kind, b.dtype.kind} <= {*"biufc"}:
        return _pinned(scheduler, whole)
    dtype = np.result_type(a, b)
    if dtype == np.float16 or (outs and outs[0].dtype != dtype):  # summed in a wider type
        return _pinned(scheduler, whole)
    split = _multiply_rows if b.ndim == 1 else _multiply
    result = split(scheduler, np.asarray(a, dtype), np.asarray(b, dtype))
    if not outs:
        return (result,)
    outs[0][...] = result  # only now, since it may overlap an input
    return ()


def run_unshared(scheduler: Scheduler, bound: BoundOp) -> Any:
    """As `run_kernel` does, for a short op whose inputs are values. It asks no worker for help."""
    op = bound.op
    if op.profile == "product" and not op.has_pieces:
        return run_product(scheduler, bound, bound.inputs)
    params = {**bound.params, "run_pieces": run_serially} if op.has_pieces else bound.params
    whole = partial(run_kernel, op, np, bound.inputs, params, ())
    return _pinned(scheduler, whole) if op.profile == "product" else whole()


def _per_matrix(a: Array, b: Array) -> int:
    return 0 if a.ndim < 2 or b.ndim < 2 else int(a.shape[-2] * a.shape[-1] * b.shape[-1])


def _work(a: Array, b: Array) -> int:
    """In the multiply-adds of a product of matrices."""
    if a.ndim + b.ndim == 3:
        return _VECTOR_WEIGHT * max(a.size, b.size)
    return _per_matrix(a, b) * prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))


def _piece_count(a: Array, b: Array) -> int:
    return 1 << isqrt(_work(a, b) // _GRAIN).bit_length() - 1


def _pinned(scheduler: Scheduler, fn: Callable[[], Any]) -> Any:
    return fn() if scheduler.settings.blas_threads is None else on_one_thread(fn)


@own_errstate
def _multiply(scheduler: Scheduler, a: Array, b: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    with np.errstate(all="ignore"):
        sample = a[..., :2, :1] @ b[..., :1, :2]  # for NumPy's dtype and memory order
    result = np.empty_like(sample, shape=(*batch, a.shape[-2], b.shape[-1]))
    # NumPy halves the work of `x @ x.T`, and its result is exactly symmetric.
    mirrored = (a.shape, a.strides, address(a)) == (b.mT.shape, b.mT.strides, address(b))
    count = _piece_count(a, b)
    a, b = np.broadcast_to(a, (*batch, *a.shape[-2:])), np.broadcast_to(b, (*batch, *b.shape[-2:]))
    *outer, inner = _cuts([*result.shape, a.shape[-1]], count, mirrored)
    sums = [result, *[np.empty_like(result) for _ in inner[1:]]]
    pieces: list[Piece] = []
    for (*stack, rows, columns), (total, terms) in product(
        product(*outer), zip(sums, inner, strict=True)
    ):
        if not mirrored or rows.start <= columns.start:
            left, right = a[*stack, rows, terms], b[*stack, terms, columns]
            image = total[*stack, columns, rows] if mirrored and rows != columns else None
            pieces.append(partial(_fill, left, right, total[*stack, rows, columns], image))
    run_in_parallel(scheduler, "matmul", pieces, calls_blas=True)
    for part in sums[1:]:
        result += part
    return result


def _multiply_rows(scheduler: Scheduler, matrix: Array, vector: Array) -> Array:
    result = np.empty(len(matrix), matrix.dtype)
    pieces: list[Piece] = [
        partial(_fill, matrix[rows], vector, result[rows], None)
        for rows in _slices(len(matrix), _piece_count(matrix, vector))
    ]
    run_in_parallel(scheduler, "matmul", pieces, calls_blas=True)
    return result


def _fill(left: Array, right: Array, tile: Array, image: Array | None) -> None:
    np.matmul(left, right, out=tile)
    if image is not None:
        image[...] = tile.mT


def _cuts(sizes: list[int], count: int, mirrored: bool) -> list[list[slice]]:
    """Slices of the batch axes, the rows, the columns and the inner axis, for `count` pieces."""
    parts = [1] * len(sizes)
    while prod(parts) < count:
        *batch, rows, columns, inner = (-(-size // n) for size, n in zip(sizes, parts, strict=True))
        if max(batch, default=1) > 1:
            parts[batch.index(max(batch))] *= 2
        elif inner > _TALL * max(rows, columns):
            parts[-1] *= 2
        elif mirrored:
            parts[-3] = parts[-2] = 2 * parts[-2]
        else:
            parts[-3 if rows >= columns else -2] *= 2
    return list(map(_slices, sizes, parts))


def _slices(size: int, count: int) -> list[slice]:
    edges = sorted({size * i // count for i in range(count + 1)})
    return [slice(*pair) for pair in pairwise(edges)]
