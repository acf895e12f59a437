"""The nodes of a program. They are immutable, and name their data by number.

A node's views all have the shape of the loop that computes it, with a stride of 0 where they
broadcast. No axis has a single element, so that loops which differ only in such axes are equal.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runnext.memory.layout import Layout, extent
from runnext.ops.routines import Routine

DType: TypeAlias = np.dtype[Any]


class View(NamedTuple):
    """Some elements of a numbered buffer."""

    buffer: int
    layout: Layout

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    def may_overlap(self, other: "View") -> bool:
        """Judged by their first and last bytes. Two buffers never share memory that is written."""
        if self.buffer != other.buffer:
            return False
        (low, high), (other_low, other_high) = extent(self.layout), extent(other.layout)
        return low < other_high and other_low < high


class Scalar(NamedTuple):
    """A number that is given when the program runs, and is converted to `dtype` then."""

    slot: int
    dtype: DType


Operand: TypeAlias = View | Scalar


class Function(NamedTuple):
    """An elementwise function, or the one that a reduction joins its terms with."""

    name: str
    call: Callable[..., Any]  # what defines it, on NumPy arrays
    ufunc: np.ufunc | None = None  # the one that it calls, or reduces with


# A `where` whose output is its last input. It stores only the elements that change, since another
# thread may be writing the rest.
MASKED = Function("where", partial(np.where))
# The operator on two scalars, whose bits are those of C's `pow`.
SCALAR_POWER = Function("scalar power", lambda a, b: a[()] ** b[()], np.power)


class Map(NamedTuple):
    """Converts its inputs to `types`, applies `function`, and converts the result for `output`."""

    function: Function
    inputs: tuple[Operand, ...]
    types: tuple[DType, ...]  # one for each input, and then the result's
    output: View
    origin: int = 0  # the number of the op that it comes from, whose warnings it gives


# What a `Reduce` can do: these give the same in any order of their terms, apart from rounding.
REDUCTIONS = frozenset(
    """add multiply minimum maximum fmin fmax logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor argmin argmax""".split()  # noqa: SIM905
)


class Reduce(NamedTuple):
    """Joins the terms along `axes`, as `dtype`. `output` has a stride of 0 along those."""

    function: Function
    inputs: tuple[View]
    dtype: DType
    axes: tuple[int, ...]
    output: View
    origin: int = 0
    in_numpys_order: bool = False  # for a sum of a dense operand, which then has NumPy's bits


class Shift(NamedTuple):
    """Element `i` is element `i - before` of the first input, which keeps a shape of its own.

    Outside that input, `mode` says what stands, as in `np.pad`. A "constant" is the second input.
    """

    inputs: tuple[View] | tuple[View, Operand]
    before: tuple[int, ...]
    mode: str
    output: View
    origin: int = 0


class LibraryCall(NamedTuple):
    """An op that is left to NumPy as a whole. Its views keep the layouts that they were given."""

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]  # buffers of their own, unless they are the last inputs too
    origin: int = 0
    routine: Routine | None = None  # which the engine may run in its place
    tiles: int = 1  # the threads that may share its pieces


Node: TypeAlias = Map | Reduce | Shift  # what a kernel's loop can compute


def views_read(node: Node) -> list[View]:
    return [x for x in node.inputs if isinstance(x, View)]
