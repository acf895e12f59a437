"""A step is one call of a kernel for each tile, on operands whose axes are in memory order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from runnext.memory.layout import extent
from runnext.tensor.fusion.entries import Entry, Part
from runnext.tensor.fusion.tiling import Closing, Tiling, closing_for, tiling_for


@dataclass(slots=True, eq=False)
class Step:
    """Its parts have the rank of `shape`, and a size of 1 where they broadcast or are reduced."""

    entry: Entry
    kernel: Callable[..., object]  # takes the inputs, `out`, and `axis` if it reduces
    inputs: Sequence[Any]  # parts and scalars
    output: Part
    shape: tuple[int, ...]  # empty if it must run whole, and then its parts are the entry's
    reduced: tuple[int, ...] = ()
    combine: np.ufunc | None = None  # joins the partial results of a reduction
    is_rigid: bool = False  # another tiling might round otherwise
    parts: list[Part] = field(init=False)  # the output first
    tiling: Tiling = field(init=False)
    closing: Closing | None = field(init=False)
    # By the kind of floating-point error. Any worker adds one.
    alerts: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.parts = [self.output, *[x for x in self.inputs if type(x) is Part]]
        self.tiling = tiling_for(self.shape)
        self.closing = closing_for(self.shape, self.reduced, self.tiling) if self.reduced else None
        self.is_rigid = self.is_rigid or not self.shape or self.closing is not None

    def fits(self, tiling: Tiling) -> bool:
        if tiling == self.tiling:
            return True
        depth = len(tiling.lead)
        return (
            not self.is_rigid
            and self.shape[:depth] == tiling.lead
            and min(self.reduced, default=depth) >= depth
        )


def may_overlap(a: Part, b: Part) -> bool:
    if a.block is not b.block and (a.block.born or b.block.born):
        return False
    (a_low, a_high), (b_low, b_high) = extent(a.layout), extent(b.layout)
    shift = b.block.address - a.block.address
    return a_low < b_high + shift and b_low + shift < a_high


def coincide(a: Part, b: Part) -> bool:
    """For parts that may overlap: whether each index means the same bytes in both."""
    ours, theirs = a.layout, b.layout
    return (
        a.block.address + ours.offset == b.block.address + theirs.offset
        and ours.shape == theirs.shape
        and ours.strides == theirs.strides
        and ours.dtype.itemsize == theirs.dtype.itemsize
    )


def stays_in_its_tile(part: Part, lead: tuple[int, ...]) -> bool:
    """Whether tile n of this part lies in the nth stretch of a block that the batch makes."""
    born, layout, depth = part.block.born, part.layout, len(lead)
    if born is None or layout.shape[:depth] != lead:
        return False
    cell, rest = divmod(born.nbytes, prod(lead))
    low, high = extent(layout, depth)
    if rest or low < 0 or high > cell:
        return False
    for axis in reversed(range(depth)):
        if layout.strides[axis] != cell:
            return False
        cell *= lead[axis]
    return True
