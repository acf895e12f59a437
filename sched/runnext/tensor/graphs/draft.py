"""The ops of a graph while they are being collected: their calls, and the data behind those."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import ref

from runnext.graph.ir import View
from runnext.memory.layout import Layout
from runnext.memory.storage import Replica, Storage
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.graphs.calls import Call, number_for
from runnext.tensor.impl import TensorImpl
from runnext_devices.device import Device

_NAMED_OPS = 6


class Entry(NamedTuple):
    call: Call
    scalars: Sequence[Any]
    note: Any  # on the host, how to report its errors


class Draft:
    """It holds no replica that it makes. One that nobody holds when it starts is a temporary."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.entries: list[Entry] = []
        self.sizes: list[int] = []  # of each buffer
        self.inputs: dict[int, Replica] = {}  # by buffer
        self.nbytes = 0  # at least what its inputs and its live results take
        self.numbers: dict[ref[Replica], int] = {}
        self._borrowers: list[Storage] = []  # held, so that its accesses can be found by address

    def views_for(
        self, bound: BoundOp, replicas: Sequence[Replica], layouts: Sequence[Layout]
    ) -> list[View]:
        """Of the tensors among its operands, which have those replicas and layouts."""
        tensors = [x for x in bound.operands if isinstance(x, TensorImpl)]
        layouts = layouts or [tensor._final_layout() for tensor in tensors]
        views = []
        for tensor, replica, layout in zip(tensors, replicas, layouts, strict=True):
            if (number := self.numbers.get(ref(replica))) is None:
                storage = tensor._storage
                if storage.borrowed is not None:
                    self._borrowers.append(storage)
                is_whole = storage.replicas.get(self.device) is replica
                number = self.add_input(replica, storage.nbytes() if is_whole else layout.nbytes)
            views.append(View(number, layout))
        return views

    def add(
        self, bound: BoundOp, views: list[View], results: Sequence[TensorImpl], note: Any = None
    ) -> None:
        """It takes `views`, which are those of the tensors among its operands."""
        op, count = bound.op, len(bound.inputs)
        operands: list[Any] = views
        scalars = []
        if len(views) < len(bound.operands):
            for at, x in enumerate(bound.inputs):
                if not isinstance(x, TensorImpl):
                    operands.insert(at, number_for(op, x))
                    scalars.append(x)
        for result in results:
            layout = result._final_layout()
            number = self.add_buffer(result._storage.replicas[self.device], layout.nbytes)
            operands.append(View(number, layout))
        params = tuple(bound.params.items()) if bound.params else ()
        inputs, outputs = tuple(operands[:count]), tuple(operands[count:])
        is_fused = note is None or note.context is None
        call = Call(op, inputs, params, outputs, not results, is_fused)
        self.entries.append(Entry(call, scalars, note))

    def recount(self) -> None:
        """Take the results that have been dropped off `nbytes`."""
        self.nbytes = sum(self.sizes[n] for key, n in {**self.numbers}.items() if key())

    def live_results(self) -> dict[int, Replica]:
        return {
            number: replica
            for key, number in self.numbers.items()
            if (replica := key()) is not None and number not in self.inputs
        }

    def written_inputs(self) -> set[int]:
        written = {x.buffer for call, _, _ in self.entries if call.is_write for x in call.outputs}
        return written.intersection(self.inputs)

    def add_input(self, replica: Replica, nbytes: int) -> int:
        """In this order, Ctrl-C leaves at worst a buffer that no call uses."""
        number = len(self.sizes)
        self.sizes.append(nbytes)
        self.nbytes += nbytes
        self.inputs[number] = replica
        self.numbers[ref(replica)] = number
        return number

    def add_buffer(self, replica: Replica, nbytes: int) -> int:
        self.sizes.append(nbytes)
        self.nbytes += nbytes
        number = self.numbers[ref(replica)] = len(self.sizes) - 1
        return number


def name_of(entries: Sequence[Entry]) -> str:
    names = [*{entry.call.op.name: None for entry in entries}]
    return ", ".join(names if len(names) <= _NAMED_OPS else [*names[:_NAMED_OPS], "..."])
