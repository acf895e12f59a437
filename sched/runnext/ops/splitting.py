"""Cutting a sort, scan, FFT or the like into pieces that workers compute side by side.

Such an op works along some axes, and a lane is one run of elements along those. The cut goes along
another axis. A piece is then NumPy's own call on whole lanes, so it has NumPy's bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from runnext.memory.layout import Array
from runnext.ops.dummies import dummy_of
from runnext.ops.float_errors import own_errstate
from runnext.ops.op import Op
from runnext.ops.pieces import RunPieces
from runnext.ops.shapes import Params

PIECE_SECONDS = 1e-3  # the size to aim at, by the op's estimated cost
_NARROWEST_BYTES = 128  # or neighbouring pieces would share most of their cache lines


@dataclass(frozen=True, slots=True)
class Split:
    """How one op is cut."""

    # The op's own axes, from its operand's rank and its parameters. None stands for all.
    axes: Callable[[int, Params], Any]
    # `fill(*operands, out=, **params)` computes a piece in place, which saves a copy.
    fill: Callable[..., object] | None = None
    # A piece has a multiple of this many lanes, given their length. The last takes the rest too.
    lanes: Callable[[int], int] = lambda length: 1
    reduces: bool = False  # its axes are dropped, unless it is given `keepdims`


def in_pieces(op: Op, split: Split) -> Op:
    """The op, with a kernel that cuts up a large first operand."""

    def kernel(
        xp: Any, array: Any, *rest: Any, run_pieces: RunPieces | None = None, **params: Any
    ) -> Any:
        if run_pieces is not None and "out" not in params and is_large(op, array):
            try:
                if (result := _compute(op, split, run_pieces, array, rest, params)) is not None:
                    return result
            except FloatingPointError:
                pass  # NumPy reports it below, once and in its own way
        return op.kernel(xp, array, *rest, **params)

    return replace(op, kernel=kernel, has_pieces=True)


def is_large(op: Op, array: Any) -> bool:
    return type(array) is np.ndarray and array.ndim > 1 and _pieces_wanted(op, array) > 1


def cut(op: Op, split: Split, array: Array, params: Params) -> tuple[int, list[slice]] | None:
    """The axis to cut along, and a slice of it for each piece. None if there is no good cut."""
    own = _own_axes(split, array, params)
    wanted, length = _pieces_wanted(op, array), prod(array.shape[axis] for axis in own)
    lanes, best = split.lanes(length), None
    # Among equals the outermost wins, as its pieces are the most compact.
    for axis in sorted(set(range(array.ndim)) - set(own), key=lambda x: -abs(array.strides[x])):
        size = array.shape[axis]
        grain = -(-lanes // (array.size // (length * size)))
        least = max(
            size // wanted, _NARROWEST_BYTES // (abs(array.strides[axis]) or array.itemsize)
        )
        step = grain * max(1, -(-least // grain))
        if (count := min(size // step, wanted // 2 + 1)) > (1 if best is None else best[0]):
            best = count, axis, step
    if best is None:
        return None
    _, axis, step = best
    edges = [*range(0, array.shape[axis] - step + 1, step), array.shape[axis]]
    return axis, [slice(*pair) for pair in pairwise(edges)]


def _pieces_wanted(op: Op, array: Array) -> int:
    return int(op.cost([array.shape], ()) / PIECE_SECONDS)


def _own_axes(split: Split, array: Array, params: Params) -> Sequence[int]:
    axes = split.axes(array.ndim, params)
    return range(array.ndim) if axes is None else normalize_axis_tuple(axes, array.ndim)


@own_errstate
def _compute(
    op: Op, split: Split, run_pieces: RunPieces, array: Array, rest: Sequence[Any], params: Params
) -> Any:
    """The op's result, computed in pieces, or None if it cannot be cut."""
    if array.dtype.kind == "c" and np.dtype(params.get("dtype") or complex).kind != "c":
        return None  # each piece would warn of the imaginary parts that it drops
    with np.errstate(all="ignore"):  # for NumPy's errors of type, its dtype and its memory order
        sample = (op.meta_kernel or op.kernel)(np, dummy_of(array), *rest, **params)
    if (where := cut(op, split, array, params)) is None:
        return None
    axis, spans = where
    shape: Any = op.shape([array.shape, *map(np.shape, rest)], params)
    result: Any = np.empty_like(sample, shape=shape)
    # Counted from the end, since a result may have new axes in front.
    later = set(range(axis + 1, array.ndim))
    if split.reduces and not params.get("keepdims"):
        later -= set(_own_axes(split, array, params))
    modes: Any = {kind: x if x == "ignore" else "raise" for kind, x in np.geterr().items()}

    @own_errstate
    def piece(span: slice) -> None:
        part, out = (
            array[*[slice(None)] * axis, span],
            result[..., span, *[slice(None)] * len(later)],
        )
        with np.errstate(**modes):
            if split.fill is None:
                out[...] = op.kernel(np, part, *rest, **params)
            else:
                split.fill(part, *rest, out=out, **params)

    run_pieces([partial(piece, span) for span in spans])
    return result
