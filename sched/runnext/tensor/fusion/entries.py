"""A deferred op. It holds no tensor, so a value that the program has dropped shows as dead."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Replica, Storage
from runnext.tensor.ops import Op
from runnext.tensor.shapes import Params
from runnext.tensor.sites import Site


class Block:
    """A storage's host memory, as one batch sees it."""

    __slots__ = ("address", "born", "owner", "replica")

    def __init__(
        self, replica: Replica, born: Layout | None = None, owner: Storage | None = None
    ) -> None:
        self.replica = replica
        self.born = born  # its dense layout, if the batch itself makes it
        self.owner = None if owner is None else weakref.ref(owner)
        self.address = 0  # of memory that was there before; filled in as the batch starts

    def storage(self) -> Storage | None:
        return None if self.owner is None else self.owner()

    def is_wanted(self) -> bool:
        """Whether anyone can read it after the batch."""
        return self.born is None or self.storage() is not None


class Part(NamedTuple):
    block: Block
    layout: Layout

    def array(self) -> Array:
        return self.layout.view(self.block.replica.buffer)

    def value(self) -> Any:
        return self.layout.value(self.block.replica.buffer)


class Entry(NamedTuple):
    op: Op
    inputs: Sequence[Any]  # parts and scalars
    params: Params
    output: Part
    is_write: bool  # `output` was given as `out`, and is no new value
    site: Site
    errstate: Mapping[str, str]

    def parts(self) -> list[Part]:
        return [x for x in (*self.inputs, self.output) if type(x) is Part]


def new_part(layout: Layout) -> Part:
    """For a value that no tensor stands for."""
    return Part(Block(Replica(), layout), layout)
