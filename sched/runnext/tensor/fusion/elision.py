"""Sparing `a * b` its memory in `(a * b).sum()`, when the sum has to be known on the spot.

The interpreter still holds such an operand, or a local that the function has finished with, so it
looks as wanted as any other value. The bytecode suggests which it is. In case that is wrong, an
understudy stands by to compute it again: a batch that reads what the value was made from, and so
runs before any of that changes.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from runnext.core.scheduler import Scheduler
from runnext.memory.history import enter
from runnext.memory.storage import Storage
from runnext.tensor.fusion.batch import Batch, EagerBatch
from runnext.tensor.fusion.draft import Draft
from runnext.tensor.fusion.entries import Block, Entry, Part
from runnext.tensor.fusion.liveness import loads_of_spent_local
from runnext.tensor.fusion.program import run_program
from runnext.tensor.fusion.tiling import is_large
from runnext.tensor.sites import Site


class Understudy(NamedTuple):
    batch: Batch  # which does nothing once the program has dropped the values
    values: list[Block]

    def has_work(self) -> bool:
        return not self.batch._done and any(block.is_wanted() for block in self.values)


def elide(scheduler: Scheduler, batch: Batch, entries: Sequence[Entry]) -> Understudy | None:
    """Mark the values that seem to end with the last entry as unwanted."""
    *earlier, last = entries
    held = {
        x.output.block: (x.site, storage)
        for x in earlier
        if not x.is_write
        and is_large(x.output.layout.shape)
        and (storage := x.output.block.storage()) is not None
    }
    operands = {x.block for x in last.inputs if type(x) is Part}
    unnamed = {x for x in operands & held.keys() if held[x][0].feeds(last.site)}
    uses = Counter(x.block for entry in entries for x in entry.inputs if type(x) is Part)
    spent = {x for x, (site, _) in held.items() if _is_spent(site, last.site, uses[x])}
    for elided in (unnamed | spent, unnamed):
        if elided and (found := _recipe(entries, set(elided))) is not None:
            return _understudy(scheduler, batch, *found, {x: held[x][1] for x in elided})
    return None


def _is_spent(made: Site | None, now: Site, uses: int) -> bool:
    """A load that went into no op may have stored the value elsewhere."""
    while made is not None and made.code is not now.code:
        made = made.caller
    loads = None if made is None else loads_of_spent_local(now.code, made.offset, now.offset)
    return loads is not None and loads <= uses


def _understudy(
    scheduler: Scheduler,
    batch: Batch,
    recipe: list[Entry],
    sources: dict[Block, Storage | None],
    elided: dict[Block, Storage],
) -> Understudy:
    # The sources are held, so that the batch stores those that it makes.
    held = [storage for storage in sources.values() if storage is not None]
    copies = {block: Block(block.replica) for block in sources}
    for entry in recipe:
        block = entry.output.block
        copies[block] = Block(block.replica, block.born, elided.get(block))
    again = [_over(copies, entry) for entry in recipe]
    standing_by = EagerBatch(scheduler, partial(_stand_in, scheduler, batch, again, held))
    assert standing_by.work is not None
    enter(standing_by.work, [x.history for x in held], [x.history for x in elided.values()])
    for block in elided:
        block.owner = None
    return Understudy(standing_by, [copies[block] for block in elided])


def _recipe(
    entries: Sequence[Entry], needed: set[Block]
) -> tuple[list[Entry], dict[Block, Storage | None]] | None:
    """The entries that make `needed`, and the lasting blocks that they read.

    None if the batch goes on to write to any of that.
    """
    recipe: list[Entry] = []
    sources: dict[Block, Storage | None] = {}
    written: set[object] = set()
    for entry in reversed(entries):
        if entry.is_write:
            written.add(_memory(entry.output.block))
        elif entry.output.block in needed:
            if not written.isdisjoint(_memory(part.block) for part in entry.parts()):
                return None
            recipe.append(entry)
            for part in entry.parts()[:-1]:
                storage = part.block.storage()
                if part.block.born and (storage is None or part.block in needed):
                    needed.add(part.block)
                else:
                    sources[part.block] = storage
    return recipe[::-1], sources


def _memory(block: Block) -> object:
    """The same for blocks that may overlap."""
    storage = block.storage()
    return block if storage is None or storage.borrowed is None else storage.history


def _over(blocks: dict[Block, Block], entry: Entry) -> Entry:
    *inputs, output = (
        Part(blocks[x.block], x.layout) if type(x) is Part else x
        for x in (*entry.inputs, entry.output)
    )
    return entry._replace(inputs=inputs, output=output)


def _stand_in(
    scheduler: Scheduler, batch: Batch, entries: list[Entry], held: list[Storage], draft: Draft
) -> None:
    """`held` is there to keep the inputs' storages alive."""
    if any(entry.output.block.is_wanted() for entry in entries):
        batch.result()
        run_program(scheduler, entries)  # whose alerts the batch has given
