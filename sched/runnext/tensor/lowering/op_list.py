"""The ops of one graph while they are being collected, and the data behind their buffers."""

from collections.abc import Sequence
from typing import Any
from weakref import ref

from runnext.graph.ir import View
from runnext.memory.layout import Layout
from runnext.memory.storage import Replica, Storage
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.impl import TensorImpl
from runnext.tensor.lowering.calls import Call, number_for
from runnext.tensor.lowering.templates import CallTemplate, Row, template_of
from runnext_devices.device import Device


class OpList:
    """It holds its inputs, but has only weak references to its results.

    So a result that the program has dropped by the time the graph starts is a temporary, and may
    never be written to memory. The graph's lock guards all fields.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.rows: list[Row] = []
        self.sizes: list[int] = []  # of each buffer
        self.inputs: dict[int, Replica] = {}  # by buffer
        self.written: set[int] = set()  # the buffers that were given as `out`
        self.nbytes = 0  # at least what its inputs and its live results take
        self.numbers: dict[ref[Replica], int] = {}
        self.unstored: dict[int, ref[TensorImpl]] = {}  # results with no replica yet, by buffer
        self.borrowers: list[Storage] = []  # held, so that its accesses can be found by address
        # A signal handler or a finalizer may start the graph while its thread is adding an op.
        # The graph then runs a copy, and that thread looks whether the op is in it.
        self.is_adding = False
        self.frozen: OpList | None = None

    def freeze(self) -> None:
        """Keep a copy for the graph to run, as the graph starts in the middle of adding an op."""
        frozen = OpList(self.device)
        vars(frozen).update((x, y.copy()) for x, y in vars(self).items() if hasattr(y, "copy"))
        self.frozen = frozen

    def has_missed_its_last_op(self) -> bool:
        """Whether the graph started without the op just added, which must then be issued again."""
        return self.frozen is not None and len(self.frozen.rows) < len(self.rows)

    def add(
        self,
        bound: BoundOp,
        replicas: Sequence[Replica],
        layouts: Sequence[Layout],
        results: Sequence[TensorImpl],
        info: Any = None,
    ) -> CallTemplate:
        """Append an op.

        `replicas`, and `layouts` unless empty, are those of its tensor operands.
        """
        op, count = bound.op, len(bound.inputs)
        operands: list[Any] = []
        buffers: list[int] = []
        scalars = []
        for x in bound.operands:
            if isinstance(x, TensorImpl):
                at = len(buffers)
                layout = layouts[at] if layouts else x._final_layout()
                operands.append(View(at, layout))
                buffers.append(self.number_of(x._storage, replicas[at], layout))
            else:
                operands.append(number_for(op, x))
                scalars.append(x)
        if not results:
            self.written.update(buffers[-len(bound.outs) :])
        for result in results:
            layout = result._final_layout()
            operands.append(View(len(buffers), layout))
            buffers.append(self.add_buffer(result._storage.replicas[self.device], layout.nbytes))
        inputs, outputs = tuple(operands[:count]), tuple(operands[count:])
        is_fused = info is None or info.context is None
        call = Call(op, inputs, tuple(bound.params.items()), outputs, not results, is_fused)
        template = template_of(
            call, info.seconds if info else 0.0, *map(type, bound.params.values())
        )
        self.rows.append((template, tuple(buffers), scalars, info))
        return template

    def number_of(self, storage: Storage, replica: Replica, layout: Layout) -> int:
        """The number of the buffer in which an operand lies. An unknown one becomes an input."""
        if (number := self.numbers.get(ref(replica))) is not None:
            return number
        if storage.borrowed is not None:
            self.borrowers.append(storage)
        is_whole = storage.replicas.get(self.device) is replica
        return self.add_input(replica, storage.nbytes() if is_whole else layout.nbytes)

    def recount(self) -> None:
        """Take the results that have been dropped off `nbytes`."""
        stored = [n for key, n in {**self.numbers}.items() if key()]
        unstored = [n for n, key in {**self.unstored}.items() if key() is not None]
        self.nbytes = sum(self.sizes[n] for n in {*stored, *unstored})

    def live_results(self) -> dict[int, Replica]:
        """The results to which something still refers, by buffer."""
        return {
            number: replica
            for key, number in self.numbers.items()
            if (replica := key()) is not None and number not in self.inputs
        }

    def written_inputs(self) -> set[int]:
        return self.written.intersection(self.inputs)

    def add_input(self, replica: Replica, nbytes: int) -> int:
        """Returns its number. In this order, Ctrl-C leaves at worst a buffer that no call uses."""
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
