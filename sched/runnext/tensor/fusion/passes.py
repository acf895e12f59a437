"""Grouping steps into passes, each of which sweeps over memory once.

Two steps may share a pass if, wherever one writes what the other uses, they meet within one tile.
Steps are placed last to first, each as late as it can go, so a value is made where it is used.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runnext.tensor.fusion.entries import Block, Part
from runnext.tensor.fusion.steps import Step, coincide, may_overlap, stays_in_its_tile
from runnext.tensor.fusion.tiling import Closing, Tiling, is_large

_ENOUGH_TILES = 16  # to share out


class _Use(NamedTuple):
    part: Part
    is_partial: bool  # the output of a closing reduction, which no tile has whole
    within: "Pass"


_Meeting = tuple[Part, Part]


class Pass:
    __slots__ = ("closing", "meetings", "steps", "tiling")

    def __init__(self, step: Step) -> None:
        self.steps = [step]  # in program order, once planning is over
        self.tiling: Tiling = step.tiling
        self.closing: Closing | None = step.closing
        self.meetings: list[_Meeting] = []  # that hold only for some tilings

    def take(self, step: Step, meetings: list[_Meeting]) -> bool:
        """Put it before the steps that are there, if it can join them."""
        if step.closing and self.closing and step.closing != self.closing:
            return False
        tiling = self.tiling
        if step.tiling.count > tiling.count or (step.is_rigid and step.tiling != tiling):
            # Tiles may shrink for a wider step, but never grow.
            if step.tiling.count < tiling.count:
                return False
            tiling = step.tiling
            if not all(other.fits(tiling) for other in self.steps):
                return False
        elif not step.fits(tiling):
            return False
        unchecked = meetings if tiling.lead == self.tiling.lead else [*meetings, *self.meetings]
        if tiling.lead and not all(stays_in_its_tile(x, tiling.lead) for m in unchecked for x in m):
            return False
        self.steps.append(step)
        self.meetings += meetings
        self.tiling, self.closing = tiling, self.closing or step.closing
        return True

    def widen(self) -> None:
        """Take larger tiles where the cache can afford them, and no bit depends on it."""
        if any(step.is_rigid for step in self.steps):
            return
        if len(self.steps) == 1 and type(self.steps[0].kernel) is np.ufunc:
            factor = 8  # as nothing is read twice
        else:
            factor = 2 if all(_is_narrow(x) for step in self.steps for x in step.parts) else 1
        lead, rows = self.tiling
        if (factor := min(factor, self.tiling.count // _ENOUGH_TILES)) > 1:
            self.tiling = Tiling(lead, min(factor * rows, lead[-1]))


def _is_narrow(part: Part) -> bool:
    return part.layout.dtype.itemsize <= 4 or not is_large(part.layout.shape)


def plan_passes(steps: Sequence[Step]) -> list[Pass]:
    passes: list[Pass] = []  # the last first
    # Memory that was there before is all under None, since two blocks of it may overlap.
    # Only the first use of each part is listed: what precedes that precedes the others too.
    reads: defaultdict[Block | None, dict[Part, _Use]] = defaultdict(dict)
    writes: defaultdict[Block | None, dict[Part, _Use]] = defaultdict(dict)
    home = None
    for step in reversed(steps):
        output = step.output
        conflicts = [(output, use) for use in reads[_space(output)].values()]
        conflicts += [(x, use) for x in step.parts for use in writes[_space(x)].values()]
        conflicts = [(part, use) for part, use in conflicts if may_overlap(part, use.part)]
        home = _place(step, conflicts, passes, home)
        for part in step.parts[1:]:
            other = reads[_space(part)].get(part)
            if other is None or passes.index(other.within) < passes.index(home):
                reads[_space(part)][part] = _Use(part, False, home)
        reads[_space(output)].pop(output, None)
        writes[_space(output)][output] = _Use(output, step.closing is not None, home)
    for each in passes:
        each.steps.reverse()
        each.widen()
    return passes[::-1]


def _place(
    step: Step, conflicts: list[tuple[Part, _Use]], passes: list[Pass], neighbour: Pass | None
) -> Pass:
    """In the first pass that must follow it, or else just before that one."""
    position = 0
    if neighbour is not None:
        followers = {use.within for _, use in conflicts} or {neighbour}
        position = max(map(passes.index, followers))
        first = passes[position]
        meetings = _meetings(step, [pair for pair in conflicts if pair[1].within is first])
        if meetings is not None and first.take(step, meetings):
            return first
        position += 1
        if position < len(passes) and passes[position].take(step, []):
            return passes[position]
    passes.insert(position, Pass(step))
    return passes[position]


def _meetings(step: Step, conflicts: list[tuple[Part, _Use]]) -> list[_Meeting] | None:
    """The conflicts that a tiling has to be checked against, or None if none would do."""
    meetings = []
    for part, use in conflicts:
        if use.is_partial or (step.closing and part is step.output):
            return None
        if not coincide(part, use.part):
            meetings.append((part, use.part))
    return meetings


def _space(part: Part) -> Block | None:
    return part.block if part.block.born else None
