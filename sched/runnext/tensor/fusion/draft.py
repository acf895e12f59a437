"""The entries of a batch while they are being collected."""

from collections.abc import Mapping

from runnext.memory.storage import Replica, Storage
from runnext.tensor.fusion.entries import Block, Entry, Part
from runnext.tensor.handle import Handle
from runnext.tensor.record import OpRecord
from runnext.tensor.sites import Site
from runnext_devices.cpu import HOST


class Draft:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.blocks: dict[Replica, Block] = {}
        # What it uses and does not make. An earlier batch stores a value only while it is held,
        # and a borrower's claim keeps this batch's reads and writes findable by address.
        self.held: set[Storage] = set()

    def add(
        self, record: OpRecord, result: Handle | None, site: Site, errstate: Mapping[str, str]
    ) -> None:
        """`result` is the op's new tensor, unless it has `outs`."""
        inputs = [self._part(x) if isinstance(x, Handle) else x for x in record.inputs]
        if result is None:
            output = self._part(record.outs[0])
        else:
            storage, layout = result._storage, result._final_layout()
            replica = storage.replicas[HOST]
            output = Part(self.blocks.setdefault(replica, Block(replica, layout, storage)), layout)
        entry = Entry(record.op, inputs, record.params, output, result is None, site, errstate)
        self.entries.append(entry)

    def _part(self, tensor: Handle) -> Part:
        storage = tensor._storage
        replica = storage.replicas[HOST]
        if (block := self.blocks.get(replica)) is None:
            block = self.blocks[replica] = Block(replica, None, storage)
        if block.born is None:
            self.held.add(storage)
        return Part(block, tensor._final_layout())
