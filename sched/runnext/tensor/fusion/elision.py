"""Sparing `a * b` its memory in `(a * b).sum()`, when the sum has to be known on the spot.

The interpreter still holds such an operand, so it looks as wanted as a named one. The bytecode
suggests which it is. In case that is wrong, an understudy stands by to compute it again: a batch
that reads what the operand was made from, and so runs before any of that changes.
"""

from collections.abc import Sequence
from functools import partial

from runnext.core.scheduler import Scheduler
from runnext.memory.history import enter
from runnext.memory.storage import Storage
from runnext.tensor.fusion.batch import Batch, EagerBatch
from runnext.tensor.fusion.draft import Draft
from runnext.tensor.fusion.entries import Block, Entry, Part
from runnext.tensor.fusion.program import run_program
from runnext.tensor.fusion.tiling import is_large


def elide_operands(scheduler: Scheduler, batch: Batch, entries: Sequence[Entry]) -> Batch | None:
    """Mark the last entry's unnamed operands as unwanted, and return their understudy."""
    *earlier, last = entries
    operands = {x.block for x in last.inputs if type(x) is Part}
    unnamed = {
        x.output.block: storage
        for x in earlier
        if x.output.block in operands
        and not x.is_write
        and is_large(x.output.layout.shape)
        and x.site.feeds(last.site)
        and (storage := x.output.block.storage()) is not None
    }
    if not unnamed:
        return None
    recipe, sources = _recipe(entries, set(unnamed))
    if recipe is None:
        return None
    # The sources are held, so that the batch stores those that it makes.
    held = [storage for storage in sources.values() if storage is not None]
    copies = {block: Block(block.replica) for block in sources}
    for entry in recipe:
        block = entry.output.block
        copies[block] = Block(block.replica, block.born, unnamed.get(block))
    again = [_over(copies, entry) for entry in recipe]
    understudy = EagerBatch(scheduler, partial(_stand_in, scheduler, batch, again, held))
    assert understudy.work is not None
    enter(understudy.work, [x.history for x in held], [x.history for x in unnamed.values()])
    for block in unnamed:
        block.owner = None
    return understudy


def _recipe(
    entries: Sequence[Entry], needed: set[Block]
) -> tuple[list[Entry] | None, dict[Block, Storage | None]]:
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
                return None, {}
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
    if any(entry.output.block.is_wanted() for entry in entries):
        batch.result()
        run_program(scheduler, entries)  # whose alerts the batch has given
