"""The plan of one stage: its grid, and its operands' slots.

The stage's plain code and the code that the JIT swaps in later both follow it.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

from runnext.backends import jit
from runnext.backends.native import grid as grids
from runnext.backends.native.extension import (
    ANY_ORDER,
    AS_NUMPY,
    IN_PARTIALS,
    IN_SCALARS,
    IN_TURN,
    SCALAR_BYTES,
)
from runnext.backends.native.loops import reducer_for
from runnext.graph.fuse import Kernel
from runnext.graph.ir import Map, Operand, Reduce, Scalar, Shift, View
from runnext.memory.layout import Layout

PARTIALS = -1  # the buffer of a reduction's partial results


class Reduction:
    """One stage of a `Reduce`. Its totals go to `target`: the output, or else partial results."""

    def __init__(self, node: Reduce, number: int, terms: View, axes: tuple[int, ...]) -> None:
        if (reducer := reducer_for(node.function, node.dtype)) is None:
            raise ValueError(f"there is no native reduction by {node.function.name!r}")
        self.node, self.number, self.terms, self.reducer = node, number, terms, reducer
        is_first = terms.buffer != PARTIALS
        self.search = reducer.search if is_first else 0
        if node.in_numpys_order:
            self.order, self.grid = AS_NUMPY, grids.in_numpys_order(terms.layout, axes)
        else:
            self.order = IN_TURN if reducer.is_ordered else ANY_ORDER
            self.grid = grids.for_reduction(
                terms.layout,
                axes,
                reducer.total.itemsize,
                is_search=bool(self.search),
                is_ordered=reducer.is_ordered,
            )
        # Every stage keeps the same axes, in the same order.
        kept = [axis for axis in range(len(terms.layout.shape)) if axis not in axes]
        output = node.output.layout
        strides = [x for axis, x in enumerate(output.strides) if axis not in node.axes]
        buffer, dtype, offset = node.output.buffer, output.dtype, output.offset
        self.partials: View | None = None
        if (chunks := self.grid.span_chunks) > 1:
            shape = (chunks, *[terms.layout.shape[axis] for axis in kept])
            order = [0, *[1 + kept.index(axis) for axis in self.grid.axes if axis in kept]]
            buffer, dtype = PARTIALS, reducer.total
            offset = 0 if is_first else terms.layout.offset + terms.layout.nbytes
            self.partials = View(buffer, Layout.dense(shape, dtype, order)._replace(offset=offset))
            strides = [*self.partials.layout.strides[1:]]
        for axis in sorted(axes):
            strides.insert(axis, 0)
        self.target = View(buffer, Layout(terms.layout.shape, dtype, tuple(strides), offset=offset))


class StagePlan:
    """Slots go first to the operands that move with the block, then to the sources of shifts, to
    the scalars, and to the identity of a reduction.
    """

    def __init__(
        self, kernel: Kernel, reduction: Reduction | None = None, most: int = 2 * grids.BLOCK
    ) -> None:
        """A block of elementwise work has at `most` so many elements."""
        self.kernel = kernel
        shifts: list[Shift] = []
        read: dict[Operand, None] = {}
        widest = 1
        for number, node in enumerate(kernel.nodes):
            inputs = node.inputs
            if isinstance(node, Shift):
                shifts.append(node)
                inputs = inputs[1:]
            elif isinstance(node, Map):
                widest = max(widest, node.types[0].itemsize, node.types[-1].itemsize)
            else:
                reduction = Reduction(node, number, node.inputs[0], node.axes)
            read.update(dict.fromkeys(inputs))
        self.reduction = reduction
        self.loads = dict.fromkeys(x for x in kernel.loads if not shifts or x in read)
        self.stores = dict.fromkeys(kernel.stores)
        self.scalars = [x for x in read if isinstance(x, Scalar)]
        sources = {node.inputs[0]: None for node in shifts}
        self.is_wanted = False  # whether anything takes the reduction's totals
        if reduction:
            self.is_wanted = reduction.node.output in self.stores or bool(reduction.partials)
            self.stores.pop(reduction.node.output, None)
            self.grid = reduction.grid
        else:
            layouts = [x.layout for x in (*self.stores, *self.loads)]
            layouts = layouts or [kernel.nodes[0].output.layout]
            widest = max(widest, *[x.dtype.itemsize for x in layouts])
            shifted = [x.layout for x in sources]
            self.grid = grids.for_map(layouts, shifted, widest, _calls_when_hot(kernel), most)
        moving = self.loads | self.stores
        if reduction and self.is_wanted:
            moving[reduction.target] = None
        self._moving = len(moving)
        self._views = [*moving, *sources]
        self.slots: dict[Operand, int] = {x: slot for slot, x in enumerate(moving)}
        self.source_slots = {x: slot for slot, x in enumerate(sources, len(moving))}
        self.slots.update((x, slot) for slot, x in enumerate(self.scalars, len(self._views)))
        self.identity_slot = len(self._views) + len(self.scalars)
        # Each shift has a slot for its result, since that may lie in its source.
        self.first_shift_slot = self.identity_slot + 1
        self.first_register = self.first_shift_slot + len(shifts)
        self.block = prod(self.grid.block)

    def next_stage(self) -> "StagePlan | None":
        """The one that joins this one's partial results."""
        if not (last := self.reduction) or not (partials := last.partials):
            return None
        stores = tuple(x for x in self.kernel.stores if x == last.node.output)
        reduction = Reduction(last.node, last.number, partials, (0,))
        return StagePlan(Kernel(partials.layout.shape, (), (partials,), stores), reduction)

    def is_uniform(self, operand: Operand) -> bool:
        return isinstance(operand, Scalar) or self.grid.step(operand.layout) == 0

    def identity(self) -> Any:
        """It comes first among the scalars of a run, so that every stage finds it."""
        identity = self.reduction.reducer.identity if self.reduction else None
        return b"" if identity is None else identity

    def encode(self, blocks: Mapping[int, int], nanoseconds: float) -> tuple[tuple[int, ...], int]:
        """A `Grid` of kernels.h, and the number of its tiles."""
        words, tiles = self.grid.encode(self.first_shift_slot, self._moving, nanoseconds)
        for buffer, layout in self._views:
            words += IN_PARTIALS if buffer == PARTIALS else blocks[buffer], layout.offset
            words += self.grid.strides(layout)
        still = [0] * len(self.grid.axes)
        for place in (*range(1, len(self.scalars) + 1), 0):
            words += IN_SCALARS, place * SCALAR_BYTES, *still
        return tuple(words), tiles


def _calls_when_hot(kernel: Kernel) -> int:
    """About how many loops a block will call, once the JIT has merged those that it can."""
    if not jit.is_available():
        return len(kernel.nodes)
    return 1 + sum(not (isinstance(x, Map) and jit.can_compile(x)) for x in kernel.nodes)
