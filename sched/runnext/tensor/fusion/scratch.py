"""Room for one tile of each value that lives and dies within a pass."""

from collections import defaultdict
from collections.abc import Collection
from math import prod

import numpy as np

from runnext.memory.layout import Array, address
from runnext.tensor.fusion.entries import Block, Part
from runnext.tensor.fusion.passes import Pass
from runnext.tensor.fusion.steps import Step

_CACHE_LINE = 64


class Scratch:
    """Where each such value lies in a worker's slab. A place is used again once it is free."""

    def __init__(self, within: Pass, blocks: Collection[Block]) -> None:
        self._lead, rows = within.tiling
        self.offsets: dict[Block, int] = {}
        self._nbytes = 0
        last_use = {part.block: step for step in within.steps for part in step.parts}
        free: defaultdict[int, list[int]] = defaultdict(list)  # by the bytes in a row of a tile
        for step in within.steps:
            ending = {x.block: None for x in step.parts if last_use[x.block] is step}
            made = step.output.block
            if made in blocks and made not in self.offsets:
                cell = self._cell(made)
                if (spent := self._overwritable(step, ending)) is not None:
                    self.offsets[made] = self.offsets[spent]
                    del ending[spent]
                elif free[cell]:
                    self.offsets[made] = free[cell].pop()
                else:
                    self.offsets[made] = self._nbytes
                    self._nbytes += cell * rows + -cell * rows % _CACHE_LINE
            for block in ending.keys() & self.offsets.keys():
                free[self._cell(block)].append(self.offsets[block])

    def allocate(self) -> Array:
        slab = np.empty(self._nbytes + _CACHE_LINE, np.uint8)
        return slab[-address(slab) % _CACHE_LINE :]

    def view(self, slab: Array, part: Part, rows: int) -> Array:
        depth, layout = len(self._lead), part.layout
        offset = self.offsets[part.block] + layout.offset
        shape = (rows, *layout.shape[depth:])
        return np.ndarray(shape, layout.dtype, slab, offset, layout.strides[depth - 1 :])

    def _cell(self, block: Block) -> int:
        assert block.born is not None
        return block.born.nbytes // prod(self._lead)

    def _overwritable(self, step: Step, ending: Collection[Block]) -> Block | None:
        """An input that a ufunc reads for the last time, each element just before it is written."""
        if type(step.kernel) is np.ufunc:
            for block, _ in step.parts[1:]:
                if (
                    block in ending
                    and block in self.offsets
                    and self._cell(block) == self._cell(step.output.block)
                    and all(x.layout == step.output.layout for x in step.parts if x.block is block)
                ):
                    return block
        return None
