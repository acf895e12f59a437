"""What the ops of this package share: their form, their pieces, and issuing one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runnext.ops.op import CostRule, Op
from runnext.tensor.bound_op import BoundOp

_PIECE_ELEMENTS = 1 << 17


def nn_op(
    name: str,
    shape: Any,
    cost: CostRule,
    kernel: Callable[..., Any],
    typed_by: int = 0,
    **fields: Any,
) -> Op:
    """For a kernel that works in pieces, and returns C order and the dtype of one operand.

    `shape` is only asked once its operands' shapes are known.
    """

    def meta_kernel(xp: Any, *operands: Any, **params: Any) -> Any:
        return np.empty((), operands[typed_by].dtype)

    return Op(name, shape, cost, kernel, meta_kernel=meta_kernel, has_pieces=True, **fields)


def issue(op: Op, first: Any, *others: Any, **params: Any) -> Any:
    """Dispatch an op whose first operand is a tensor."""
    return first._dispatcher.dispatch(BoundOp(op, [first, *others], params))


def cuts(size: int, most: int) -> list[slice]:
    """As few slices of at most this length as cover `size`, and as even as can be."""
    count = -(-size // max(most, 1))
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def even_length(size: int, most: int) -> int:
    """The shortest with which as few slices cover `size` as would with `most`."""
    return -(-size // -(-size // max(most, 1)))


def slabs(xp: Any, size: int, elements: int) -> Sequence[slice]:
    """Slices of an axis, for work on this many elements in all. A GPU takes it whole."""
    return cuts(size, size * _PIECE_ELEMENTS // max(elements, 1) if xp is np else size)


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """An index that applies `part` to this axis."""
    return (*[slice(None)] * axis, part)
