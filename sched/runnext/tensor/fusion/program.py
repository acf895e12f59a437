"""Running a list of entries: which values get memory of their own, and for how long."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runnext.core.scheduler import Scheduler
from runnext.memory.layout import Array, Layout, address
from runnext.tensor.fusion.alerts import Alert, alerts_of
from runnext.tensor.fusion.entries import Block, Entry
from runnext.tensor.fusion.lowering import lower
from runnext.tensor.fusion.passes import Pass, plan_passes
from runnext.tensor.fusion.steps import stays_in_its_tile
from runnext.tensor.fusion.sweep import Sweep, run_whole
from runnext.tensor.fusion.timing import PassTimer


class Outcome(NamedTuple):
    passes: list[Pass]
    stored: set[Block]  # the new values that took memory of their full size
    alerts: list[Alert]


def run_program(
    scheduler: Scheduler, entries: Sequence[Entry], also_wanted: Sequence[Block] = ()
) -> Outcome:
    """Fills the replicas of the wanted blocks."""
    # An op that was not deferred is in the trace already.
    tracer = None if also_wanted else scheduler.tracer
    _find_addresses(entries)
    steps = [step for entry in entries for step in lower(entry)]
    last_steps = () if tracer is None else set({id(step.entry): step for step in steps}.values())
    passes = plan_passes(steps)
    blocks = [_new_blocks(each) for each in passes]
    last_pass = {block: index for index, used in enumerate(blocks) for block in used}
    wanted = {block for block in last_pass if block.is_wanted()}.union(also_wanted)
    stored: set[Block] = set()
    # Fresh memory costs a page fault for every page, so a loop's next temporary takes its last.
    unmade = Counter(block.born for block in last_pass)
    spare: dict[Layout | None, Array] = {}
    for index, each in enumerate(passes):
        ending = {block for block in blocks[index] if last_pass[block] == index} - wanted
        transient = {block for block in ending - stored if blocks[index][block]}
        unmade.subtract(block.born for block in blocks[index].keys() - stored)
        for block in blocks[index].keys() - transient - stored:
            block.replica.buffer = _allocate(block.born, spare)
            stored.add(block)
        if tracer is None:
            _run_pass(scheduler, each, transient, None)
        else:
            with (timer := PassTimer(tracer, each, last_steps)):
                _run_pass(scheduler, each, transient, timer)
        for block in ending - transient:
            spare[block.born], block.replica.buffer = block.replica.buffer, None
        spare = {layout: buffer for layout, buffer in spare.items() if unmade[layout]}
    return Outcome(passes, stored, alerts_of(steps))


def _run_pass(
    scheduler: Scheduler, within: Pass, transient: set[Block], timer: PassTimer | None
) -> None:
    if within.tiling.lead:
        Sweep(within, transient, timer).run(scheduler)
    else:
        run_whole(within, timer)


def _find_addresses(entries: Sequence[Entry]) -> None:
    """They tell which writes meet which reads, so without a write nobody asks."""
    if any(entry.is_write for entry in entries):
        for block in {x.block for entry in entries for x in entry.parts() if not x.block.born}:
            block.address = address(block.replica.buffer)


def _new_blocks(within: Pass) -> dict[Block, bool]:
    """The batch's own values that it uses, and whether it could do with a tile of each."""
    lead = within.tiling.lead
    blocks: dict[Block, bool] = {}
    for part in {part for step in within.steps for part in step.parts if part.block.born}:
        by_tile = bool(lead) and stays_in_its_tile(part, lead)
        blocks[part.block] = by_tile and blocks.get(part.block, True)
    return blocks


def _allocate(layout: Layout | None, spare: dict[Layout | None, Array]) -> Array:
    assert layout is not None
    if layout in spare:
        return spare.pop(layout)
    return np.ndarray(layout.shape, layout.dtype, strides=layout.strides)
