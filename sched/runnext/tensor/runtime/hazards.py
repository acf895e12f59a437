"""What an op has to wait for, and the record of its own accesses for later ops.

A read follows the earlier writes of its storage, and a write also follows the earlier reads. Every
op that does not run inline is ordered here, whether it joins a graph or goes by itself. The one
exception is `graphs.fast_path`, which gives the same answer for the commonest case.
"""

from collections.abc import Sequence
from typing import Any

from runnext.core.lowlevel import Future, Scheduler
from runnext.memory.history import Work, enter
from runnext.memory.layout import Layout
from runnext.memory.storage import Replica, Storage
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.impl import TensorImpl
from runnext.tensor.runtime import transfers
from runnext_devices.cpu import HOST
from runnext_devices.device import Device

# Of a device's memory. So little is taken to fit, as it takes time to ask what is free.
SMALL_SHARE = 1 / 64


class Hazards:
    """The dependencies of one op. Making it starts the transfers of the op's operands.

    `new` are the tensors that the op makes. Nothing else knows of the op until `enter` is called.
    """

    __slots__ = (
        "_superseded",
        "_tensors",
        "device",
        "follows",
        "layouts",
        "needs",
        "new",
        "outs",
        "replicas",
        "written",
    )

    def __init__(
        self, scheduler: Scheduler, bound: BoundOp, device: Device, new: Sequence[TensorImpl]
    ) -> None:
        self.device = device
        self.new = new
        self.needs: list[Future[Any]] = []  # whose failure is the op's own
        self.follows: list[Future[Any]] = []  # which only have to end first
        self.written = [tensor._storage.history for tensor in (*bound.outs, *new)]
        self.outs = bound.outs
        self._superseded: list[Work] = []
        if bound.outs:
            # Readers first, as `runnext.memory.history` explains.
            for history in self.written:
                self._superseded += [*history.reads]
            self.follows += [work.seen_from(device) for work in self._superseded]
            for history in self.written:
                self._superseded += [*history.writes]
        # For each tensor among the operands. On the host, layouts may not be known yet.
        self._tensors = [x for x in bound.operands if isinstance(x, TensorImpl)]
        self.replicas: list[Replica] = []
        self.layouts: list[Layout] = []
        for tensor in self._tensors:
            if device is HOST:
                replica = transfers.replica_for(scheduler, tensor._storage, HOST, self.needs)
            else:
                replica, layout = transfers.operand_on(device, tensor, self.needs)
                self.layouts.append(layout)
            self.replicas.append(replica)

    def enter(self, work: Work) -> None:
        """Record `work`, which does this op and perhaps others, in the operands' histories."""
        first_out = len(self._tensors) - len(self.outs)
        read = [tensor._storage.history for tensor in self._tensors[:first_out]]
        enter(work, read, self.written, [x for x in self._superseded if x is not work])
        for index, out in enumerate(self.outs, first_out):
            out._storage.note_write(self.device, self.replicas[index])

    def storages(self) -> list[Storage]:
        return [tensor._storage for tensor in self._tensors]

    def producers(self) -> list[Future[Any]]:
        """What a stream waits for before the op."""
        histories = [tensor._storage.history for tensor in self._tensors]
        return [*self.follows, *transfers.producers(histories, self.replicas)]

    def nbytes(self) -> int:
        """An upper bound on the bytes of the op's operands and results on its device."""
        total = 0
        for tensor in (*self._tensors, *self.new):
            storage = tensor._storage
            is_whole = self.device in storage.replicas
            total += storage.nbytes() if is_whole else tensor._final_layout().nbytes
        return total

    def fit_easily(self, more_bytes: int = 0) -> bool:
        """Whether the op is sure to find room on its device, along with `more_bytes`."""
        nbytes, capacity = self.nbytes() + more_bytes, self.device._capacity()
        if nbytes <= capacity * SMALL_SHARE:
            return True
        return nbytes <= capacity / 2 and self.device._has_room(nbytes)
