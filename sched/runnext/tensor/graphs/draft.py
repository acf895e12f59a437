"""Ops that are to be launched together: their calls, and the data that those stand for."""

from collections.abc import Sequence
from typing import Any
from weakref import ref

import numpy as np

from runnext.backends import reference
from runnext.backends.cuda import launching
from runnext.graph.ir import View
from runnext.memory.layout import Layout
from runnext.memory.storage import Replica
from runnext.tensor.graphs.calls import Call, number_for
from runnext.tensor.graphs.programs import program_for
from runnext.tensor.handle import Handle
from runnext.tensor.record import OpRecord, note_origin
from runnext_devices.cuda.cards import CudaDevice
from runnext_devices.event import Event
from runnext_devices.streams.device import StreamDevice

_NAMED_OPS = 6
_new = tuple.__new__  # a named tuple's own constructor is Python, and takes twice as long


class Draft:
    """It holds no replica that it makes. One that nobody holds at the launch is a temporary."""

    def __init__(self, device: StreamDevice, place: tuple[str, int]) -> None:
        self.device = device
        self.place = place  # of its first op
        self.calls: list[tuple[Call, list[Any]]] = []  # each with its scalars
        self.nbytes = 0  # at least what its inputs and its live results take
        self._numbers: dict[ref[Replica], int] = {}
        self._sizes: list[int] = []
        self._inputs: dict[int, Replica] = {}
        self._launch: Any = None

    def add(
        self,
        record: OpRecord,
        replicas: Sequence[Replica],
        layouts: Sequence[Layout],
        results: Sequence[Handle],
    ) -> None:
        """`replicas` and `layouts` are those of the tensors among its operands."""
        tensors = [x for x in record.operands if isinstance(x, Handle)]
        views = []
        for tensor, replica, layout in zip(tensors, replicas, layouts, strict=True):
            if (number := self._numbers.get(ref(replica))) is None:
                self._inputs[len(self._sizes)] = replica
                storage = tensor._storage
                is_whole = storage.replicas.get(self.device) is replica
                number = self._number(replica, storage.nbytes() if is_whole else layout.nbytes)
            views.append(View(number, layout))
        self.add_call(record, views, results)

    def view_of(self, tensor: Handle) -> View | None:
        """None unless it has used that very memory already."""
        replica, layout = tensor._storage.replica_on(self.device), tensor._layout
        number = None if replica is None else self._numbers.get(ref(replica))
        return None if number is None or layout is None else _new(View, (number, layout))

    def add_call(self, record: OpRecord, views: list[View], results: Sequence[Handle]) -> None:
        """It takes `views`, which are those of the tensors among its operands."""
        op, count = record.op, len(record.inputs)
        operands: list[Any] = views
        scalars = []
        if len(views) < len(record.operands):
            for at, x in enumerate(record.inputs):
                if not isinstance(x, Handle):
                    operands.insert(at, number_for(op, x))
                    scalars.append(x)
        for result in results:
            layout = result._final_layout()
            number = self._number(result._storage.replicas[self.device], layout.nbytes)
            operands.append(_new(View, (number, layout)))
        params = tuple(record.params.items()) if record.params else ()
        fields = op, tuple(operands[:count]), params, tuple(operands[count:]), not results
        self.calls.append((_new(Call, fields), scalars))

    def recount(self) -> None:
        """Take the results that have been dropped off `nbytes`."""
        self.nbytes = sum(self._sizes[n] for key, n in {**self._numbers}.items() if key())

    def result_bytes(self) -> int:
        return sum(self._sizes[number] for number in self._live_results())

    def name(self) -> str:
        names = [*{call.op.name: None for call, _ in self.calls}]
        return ", ".join(names if len(names) <= _NAMED_OPS else [*names[:_NAMED_OPS], "..."])

    def launch(self) -> tuple[Event]:
        """Once its inputs have been launched. It may be repeated after Ctrl-C."""
        if self._launch is None:
            written = {x.buffer for call, _ in self.calls if call.is_write for x in call.outputs}
            inputs = sorted(self._inputs, key=written.__contains__)
            results = self._live_results()
            kernel = _Kernel(self, (*inputs, *results), len(inputs))
            launch = self.device._prepare(
                kernel,
                [self._inputs[number].buffer for number in inputs],
                [self._sizes[number] for number in results],
                len(written.intersection(inputs)),
            )
            for replica, buffer in zip(results.values(), launch.outputs, strict=True):
                replica.buffer = buffer
            self._launch = launch
        self.device._submit(self._launch)
        return (self._launch.event,)

    def _number(self, replica: Replica, nbytes: int) -> int:
        self._sizes.append(nbytes)
        self.nbytes += nbytes
        number = self._numbers[ref(replica)] = len(self._sizes) - 1
        return number

    def _live_results(self) -> dict[int, Replica]:
        return {
            number: replica
            for key, number in self._numbers.items()
            if (replica := key()) is not None and number not in self._inputs
        }


class _Kernel:
    """What the device calls, on its own thread. So planning and compiling hold up no caller."""

    def __init__(self, draft: Draft, given: tuple[int, ...], inputs: int) -> None:
        self.__name__ = draft.name()
        self.launches = 0
        self._calls = draft.calls
        self._place = draft.place
        self._sizes = tuple(draft._sizes)
        self._given = given
        self._inputs = inputs
        self._run = launching.run if isinstance(draft.device, CudaDevice) else reference.run

    def __call__(self, xp: Any, *blocks: Any) -> list[Any]:
        try:
            program = program_for(tuple([x for x, _ in self._calls]), self._sizes, self._given)
            sizes = [self._sizes[number] for number in self._given[self._inputs :]]
            # All memory is taken first, so that an attempt that lacks it has had no effect.
            new = [xp.empty(size, np.uint8) for size in (*sizes, *program.scratch)]
            scalars = [x for _, own in self._calls for x in own] + [*program.constants]
            self.launches = self._run(xp, program, self.__name__, [*blocks, *new], scalars)
        except Exception as error:
            note_origin(error, self.__name__, self._place)
            raise
        return new[: len(sizes)]
