"""An op with numbered buffers in the place of its data, so that it can be a key of a cache."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from runnext.graph.ir import View
from runnext.ops.op import Op

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})


class Number(NamedTuple):
    """A scalar operand. Its value is bound when the program runs, so a loop needs one program."""

    kind: Any  # its type: Python's, which yields to an array's, or NumPy's
    exponent: Any = None  # its value, where that decides which function NumPy calls


class Call(NamedTuple):
    op: Op
    inputs: tuple[View | Number, ...]
    params: tuple[tuple[str, Any], ...]
    outputs: tuple[View, ...]
    is_write: bool  # the outputs were given as `out`
    is_fused: bool = True  # if not, it is a call to NumPy


def number_for(op: Op, value: Any) -> Number:
    """What has to be known of a scalar operand in order to lower the op."""
    kind = type(value)
    if op.types_by_value and not isinstance(value, np.generic) and value in (-1, 0.5, 2):
        return Number(kind, value)
    if kind is int and 0 <= value < 256 and op.name in COMPARISONS:
        return _of_kind(Byte)
    return _of_kind(Unsigned if kind is int and value >= 2**63 else kind)


_of_kind: Callable[[Any], Number] = cache(Number)


class Unsigned(int):
    """Stands for a Python integer that is too large for `int64`."""


class Byte(int):
    """Stands for one that fits `uint8`, so that a comparison need not widen the other operand."""
