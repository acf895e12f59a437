"""How a matrix product is cut into pieces that workers compute side by side.

Only the shapes decide the cut, so the result's bits do not depend on the number of workers.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from runnext.memory import views
from runnext.memory.layout import Array, Layout
from runnext.ops.op import Dims
from runnext.ops.routines import LoopUse, Routine
from runnext.ops.shapes import Params

# Up to both of these, in elements and in multiply-adds, OpenBLAS uses one thread by itself.
SMALL_OPERAND = 8192
SMALL_PRODUCT = 1 << 18
_COMPLEX_WEIGHT = 32  # OpenBLAS starts threads far sooner for complex numbers
# The number of pieces is about sqrt(multiply-adds / GRAIN): 2 for 512³, and 32 for 4096³.
GRAIN = 1 << 25
# A piece of so many multiply-adds is halved further where that costs little: up to `_CHEAP_PIECES`.
WORTH_HALVING = 1 << 21
_CHEAP_PIECES = 16
_VECTOR_WEIGHT = 64  # a matrix times a vector waits on memory, as it uses each element once
_LONG = 8  # if one side is this many times the other, packing the short one again costs little
_VECTOR = 16  # elements; wide pieces are a multiple of it, which suits BLAS's kernels
_NANOSECONDS_A_MULTIPLY_ADD, _NANOSECONDS_AN_ELEMENT, _NANOSECONDS_A_CALL = 0.025, 0.1, 100


class Cut(NamedTuple):
    """How a product of stacks of matrices is cut. A vector counts as a row or a column."""

    shape: Dims  # the stack, the rows, the columns and the inner axis
    piece: Dims
    joins_rows: bool  # the stack on the left counts as one tall matrix
    is_square: bool  # it may be `x @ x.T`, which NumPy makes exactly symmetric in half the time

    def may_stream(self, dtype: np.dtype[Any]) -> bool:
        """Whether its pieces are offered to the engine's own product before BLAS."""
        return len(self.shape) == 3 and dtype == np.float32 and not self.is_square


def keeps_to_one_thread(a: Array | Layout, b: Array | Layout) -> bool:
    """Whether the product is so small that BLAS uses one thread whatever it is allowed."""
    weight = _COMPLEX_WEIGHT if "c" in (a.dtype.kind, b.dtype.kind) else 1
    work = prod(a.shape[-2:]) * b.shape[-1] if len(a.shape) > 1 < len(b.shape) else 0
    largest = max(prod(a.shape), prod(b.shape))
    return weight * largest <= SMALL_OPERAND and weight * work <= SMALL_PRODUCT


def cut_of(a: Layout, b: Layout) -> Cut | None:
    """None if the product is best left as one call to NumPy. The shapes must fit each other."""
    if len(a.shape) == len(b.shape) == 1 or np.result_type(a.dtype, b.dtype).char not in _CUT_TYPES:
        return None
    is_square = len(b.shape) > 1 and _transposed(b)[:3] == a[:3]
    joins_rows = len(a.shape) > 2 == len(b.shape) and a.is_c_contiguous()
    return _cut(a.shape, b.shape, is_square, joins_rows)


# float16 is summed in a wider type.
_CUT_TYPES = "?fdgFDG" + np.typecodes["AllInteger"]


@lru_cache(maxsize=1024)
def _cut(left: Dims, right: Dims, is_square: bool, joins_rows: bool) -> Cut | None:
    has_vector = 1 in (len(left), len(right))
    stack = () if joins_rows else np.broadcast_shapes(left[:-2], right[:-2])
    rows = prod(left[:-1] if joins_rows else left[-2:-1])
    shape = (*stack, rows, right[-1] if len(right) > 1 else 1, left[-1])
    work = prod(shape) * (_VECTOR_WEIGHT if has_vector else 1)
    wanted = 1 << isqrt(max(work // GRAIN, 1)).bit_length() - 1
    parts = [1] * len(shape)
    while work:
        *stacked, rows, columns, inner = piece = [*map(_ceiling, shape, parts)]
        is_due, shorter, longer = prod(parts) < wanted, min(rows, columns), max(rows, columns)
        if not is_due and (prod(piece) < WORTH_HALVING or prod(parts) >= _CHEAP_PIECES):
            break
        if max(stacked, default=1) > 1:
            parts[stacked.index(max(stacked))] *= 2
        elif is_due and inner > _LONG * longer and not has_vector:
            parts[-1] *= 2
        elif is_due and is_square:
            parts[-3] = parts[-2] = 2 * parts[-2]
        elif is_due or (not is_square and (prod(parts) == 1 or longer >= _LONG * shorter)):
            parts[-3 if rows >= columns else -2] *= 2
        else:
            break
    if prod(parts) == 1:
        return None
    for axis in (-3, -2):
        if piece[axis] > 4 * _VECTOR:
            piece[axis] = min(_ceiling(piece[axis], _VECTOR) * _VECTOR, shape[axis])
    return Cut(shape, tuple(piece), joins_rows, is_square)


def routine(name: str, layouts: Sequence[Layout], params: Params) -> Routine | None:
    """For `matmul`, or for `dot` on at most two axes."""
    a, b, result = layouts
    if params or not a.dtype == b.dtype == result.dtype or a.dtype.char not in "fdFD":
        return None
    if name == "dot" and not all(x.is_dense() and 1 not in x.shape for x in (a, b)):
        return None  # it may choose another BLAS function than `matmul` does
    is_small = keeps_to_one_thread(a, b)
    cut = None if is_small else cut_of(a, b)
    a, b, result = _as_matrices(a, b, result, joins_rows=bool(cut and cut.joins_rows))
    inner, shape = a.shape[-1], result.shape
    block = cut.piece[:-1] if cut else shape
    if cut and (cut.piece[-1] < inner or (_transposed(b)[:3] == a[:3] and block[-1] < shape[-1])):
        return None  # its pieces are summed or mirrored
    strides = (*a.strides[:-1], 0), (*b.strides[:-2], 0, b.strides[-1]), result.strides
    nanoseconds = _NANOSECONDS_A_CALL * prod(shape[:-2]) + a.dtype.itemsize / 4 * (
        _NANOSECONDS_A_MULTIPLY_ADD * prod(shape) * inner
        + _NANOSECONDS_AN_ELEMENT * sum(prod(x.shape) for x in (a, b, result))
    )
    loops = (LoopUse(np.matmul, "matmul" if cut else name),)  # as a piece warns outside a graph
    words = inner, a.strides[-1], b.strides[-2], bool(cut and cut.may_stream(a.dtype))
    return Routine(
        "product", shape, block, strides, a.dtype, loops, words, nanoseconds, not is_small
    )


def _as_matrices(a: Layout, b: Layout, result: Layout, *, joins_rows: bool) -> tuple[Any, ...]:
    """The three layouts as stacks of matrices with the same leading axes."""
    a, b = a._replace(scalar=False), b._replace(scalar=False)
    if joins_rows:
        rows = prod(a.shape[:-1])
        return views.reshape(a, (rows, a.shape[-1])), b, views.reshape(result, (rows, b.shape[-1]))
    if len(b.shape) == 1:
        b, result = (views.index(x, (..., None)) for x in (b, result))
    if len(a.shape) == 1:
        a, result = (views.index(x, (..., None, slice(None))) for x in (a, result))
    return *(views.broadcast(x, (*result.shape[:-2], *x.shape[-2:])) for x in (a, b)), result


def _transposed(x: Layout) -> Layout:
    rank = len(x.shape)
    return views.permute(x, (*range(rank - 2), rank - 1, rank - 2))


def _ceiling(a: int, b: int) -> int:
    return -(-a // b)
