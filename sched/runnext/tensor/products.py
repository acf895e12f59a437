"""Matrix products on the host: single-threaded BLAS, and large ones in pieces across the workers.

The pieces follow from the shapes alone, so rounding does not depend on the number of workers.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from math import isqrt, prod
from typing import Any

import numpy as np

from runnext.core.blas import on_one_thread
from runnext.core.scheduler import Scheduler
from runnext.memory.layout import Array
from runnext.memory.plain import address
from runnext.tensor.record import OpRecord, run_kernel
from runnext.tensor.sharing import share_out

# Up to both of these, in elements and in multiply-adds, OpenBLAS uses one thread by itself.
_SMALL_OPERAND = 8192
_SMALL_PRODUCT = 1 << 18
_COMPLEX_WEIGHT = 32  # it takes to more threads far sooner for complex numbers
# The pieces are the square root of the multiply-adds over this: 2 for 512³, and 32 for 4096³.
_GRAIN = 1 << 25
_TALL = 8  # an inner axis this many times the outer ones is the one to cut

Piece = Callable[[], object]


def run_product(scheduler: Scheduler, record: OpRecord, values: Sequence[Any]) -> Any:
    """As `run_kernel` does, for a row whose profile is "product"."""
    inputs, outs = values[:2], values[2:]
    whole = partial(run_kernel, record.op, np, inputs, record.params, outs)
    a, b = inputs
    weight = _COMPLEX_WEIGHT if "c" in (a.dtype.kind, b.dtype.kind) else 1
    if (
        weight * max(a.size, b.size) <= _SMALL_OPERAND
        and weight * _per_matrix(a, b) <= _SMALL_PRODUCT
    ):
        return whole()
    if record.op.name != "matmul" or record.params or _multiply_adds(a, b) < 4 * _GRAIN:
        return _pinned(scheduler, whole)
    dtype = np.result_type(a, b)
    # NumPy sums float16 in a wider type, and has the message for shapes that do not fit.
    if dtype == np.float16 or a.shape[-1] != b.shape[-2] or (outs and outs[0].dtype != dtype):
        return _pinned(scheduler, whole)
    result = _multiply(scheduler, np.asarray(a, dtype), np.asarray(b, dtype))
    if not outs:
        return (result,)
    outs[0][...] = result  # only now, since it may overlap an input
    return ()


def _per_matrix(a: Array, b: Array) -> int:
    return 0 if a.ndim < 2 or b.ndim < 2 else int(a.shape[-2] * a.shape[-1] * b.shape[-1])


def _multiply_adds(a: Array, b: Array) -> int:
    return _per_matrix(a, b) * prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))


def _pinned(scheduler: Scheduler, fn: Callable[[], Any]) -> Any:
    return fn() if scheduler.blas is None else on_one_thread(fn)


def _multiply(scheduler: Scheduler, a: Array, b: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    with np.errstate(all="ignore"):
        sample = a[..., :2, :1] @ b[..., :1, :2]  # for NumPy's dtype and memory order
    result = np.empty_like(sample, shape=(*batch, a.shape[-2], b.shape[-1]))
    # NumPy halves the work of `x @ x.T`, and its result is exactly symmetric.
    mirrored = (a.shape, a.strides, address(a)) == (b.mT.shape, b.mT.strides, address(b))
    count = 1 << isqrt(_multiply_adds(a, b) // _GRAIN).bit_length() - 1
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
    share_out(scheduler, "matmul", pieces, partial(_work_through, scheduler))
    for part in sums[1:]:
        result += part
    return result


def _work_through(scheduler: Scheduler, pieces: Iterator[Piece]) -> None:
    _pinned(scheduler, lambda: [piece() for piece in pieces])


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
    edges = [
        sorted({size * i // n for i in range(n + 1)}) for size, n in zip(sizes, parts, strict=True)
    ]
    return [[slice(*pair) for pair in pairwise(axis)] for axis in edges]
