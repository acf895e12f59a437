"""Ops that call BLAS on the host.

BLAS is held to one thread, and a large product is cut into pieces that the workers share.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from runnext.backends.native import stream_product
from runnext.core.lowlevel import Scheduler, on_one_thread
from runnext.memory.layout import Array, Layout, address
from runnext.ops.float_errors import own_errstate
from runnext.ops.op import run_kernel
from runnext.ops.pieces import Piece, RunPieces, run_serially, slices_of
from runnext.ops.products import Cut, cut_of, keeps_to_one_thread
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.lowering.routes import PLAIN_PRODUCTS


def run_product(
    scheduler: Scheduler, bound: BoundOp, values: Sequence[Any], run_pieces: RunPieces
) -> Any:
    """Like `run_with`, for an op whose profile is "product"."""
    name, count = bound.op.name, len(bound.inputs)
    inputs, outs = values[:count], values[count:]
    whole = partial(run_kernel, bound.op, np, inputs, bound.params, outs)
    if name not in PLAIN_PRODUCTS or (name == "dot" and not {*map(np.ndim, inputs)} <= {1, 2}):
        return pinned(scheduler, whole)
    a, b = inputs
    if keeps_to_one_thread(a, b):
        return whole()
    if name not in ("matmul", "dot") or bound.params:
        return pinned(scheduler, whole)
    # NumPy has the message for shapes that do not fit, and only `dot` takes time spans.
    if a.shape[-1] != b.shape[-2:][0] or not {a.dtype.kind, b.dtype.kind} <= {*"biufc"}:
        return pinned(scheduler, whole)
    cut, dtype = cut_of(Layout.of(a), Layout.of(b)), np.result_type(a, b)
    if cut is None or (outs and outs[0].dtype != dtype):  # which has a say in the sums' type
        return pinned(scheduler, whole)
    result = _multiply(np.asarray(a, dtype), np.asarray(b, dtype), cut, run_pieces)
    if not outs:
        return (result,)
    outs[0][...] = result  # only now, since it may overlap an input
    return ()


def run_with(
    scheduler: Scheduler, bound: BoundOp, values: Sequence[Any], run_pieces: RunPieces
) -> Any:
    """Call an op's kernel, and return its new arrays. `run_pieces` runs the pieces, if it has any.

    For a product, `run_pieces` has to hold BLAS to one thread.
    """
    op, count = bound.op, len(bound.inputs)
    if op.profile == "product" and not op.has_pieces:
        return run_product(scheduler, bound, values, run_pieces)
    params = {**bound.params, "run_pieces": run_pieces} if op.has_pieces else bound.params
    return run_kernel(op, np, values[:count], params, values[count:])


def run_unshared(scheduler: Scheduler, bound: BoundOp, values: Sequence[Any]) -> Any:
    """Like `run_with`, with all the pieces on this thread."""

    def run_pieces(pieces: Iterable[Piece]) -> None:
        pinned(scheduler, partial(run_serially, pieces))

    is_product = bound.op.profile == "product"
    return run_with(scheduler, bound, values, run_pieces if is_product else run_serially)


def pinned(scheduler: Scheduler, fn: Callable[[], Any]) -> Any:
    """Call `fn` with BLAS held to one thread, unless the executor leaves BLAS alone."""
    return fn() if scheduler.settings.blas_threads is None else on_one_thread(fn)


@own_errstate
def _multiply(a: Array, b: Array, cut: Cut, run_pieces: RunPieces) -> Array:
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    with np.errstate(all="ignore"):
        sample = left[..., :2, :1] @ right[..., :1, :2]  # for NumPy's memory order
    target = result = np.empty_like(sample, shape=(*stack, left.shape[-2], right.shape[-1]))
    # NumPy halves the work of `x @ x.T`, and its result is exactly symmetric.
    image = right.mT
    mirrored = (left.shape, left.strides, address(a)) == (image.shape, image.strides, address(b))
    if cut.joins_rows:
        left, target = left.reshape(-1, left.shape[-1]), result.reshape(cut.shape[:-1])
    elif stack:
        left, right = (np.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (left, right))
    *outer, inner = map(slices_of, cut.shape, cut.piece)
    sums = [target, *[np.empty_like(target) for _ in inner[1:]]]
    pieces: list[Piece] = []
    fill = partial(_fill, cut.may_stream(a.dtype))
    for (*at, rows, columns), (total, terms) in product(
        product(*outer), zip(sums, inner, strict=True)
    ):
        if not mirrored or rows.start <= columns.start:
            factors = left[*at, rows, terms], right[*at, terms, columns]
            twin = total[*at, columns, rows] if mirrored and rows != columns else None
            pieces.append(partial(fill, *factors, total[*at, rows, columns], twin))
    run_pieces(pieces)
    for part in sums[1:]:
        target += part
    return result[..., 0] if b.ndim == 1 else result[..., 0, :] if a.ndim == 1 else result


def _fill(may_stream: bool, left: Array, right: Array, tile: Array, image: Array | None) -> None:
    if not (may_stream and stream_product(left, right, tile)):
        np.matmul(left, right, out=tile)
    if image is not None:
        image[...] = tile.mT
