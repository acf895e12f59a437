"""What the rows of this package share: their form, their pieces, and issuing one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runnext.tensor.ops import Op
from runnext.tensor.record import OpRecord
from runnext.tensor.rows.building import CostRule

_PIECE_ELEMENTS = 1 << 17


def row(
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

    def rehearse(xp: Any, *operands: Any, **params: Any) -> Any:
        return np.empty((), operands[typed_by].dtype)

    return Op(name, shape, cost, kernel, rehearsal=rehearse, has_pieces=True, **fields)


def issue(op: Op, first: Any, *others: Any, **params: Any) -> Any:
    return first._dispatcher.dispatch(OpRecord(op, [first, *others], params))


def cuts(size: int, most: int) -> list[slice]:
    """As few slices of at most this length as cover `size`, and as even as can be."""
    count = -(-size // max(most, 1))
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def slabs(xp: Any, size: int, elements: int) -> Sequence[slice]:
    """Slices of an axis, for work on this many elements in all. A GPU takes it whole."""
    return cuts(size, size * _PIECE_ELEMENTS // max(elements, 1) if xp is np else size)


def along(axis: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, part)
