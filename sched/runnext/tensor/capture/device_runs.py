"""Replaying a run of consecutive fused ops on a GPU as one program, in one submission.

Only fused ops take part. CuPy's functions allocate as they go, so a submission with one of them
could not be tried again after an eviction.

A CUDA graph here owns no memory, and each replay updates the kernels whose blocks have moved. So
its tensors can be evicted, its results can be kept, and no input is copied.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from runnext import ops
from runnext.backends.cuda import replaying
from runnext.core.lowlevel import scope_for_op
from runnext.graph.ir import View
from runnext.graph.program import Program
from runnext.memory.storage import Replica
from runnext.tensor.bound_op import BoundOp, note_origin
from runnext.tensor.capture.steps import CaptureStep, Recorded
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.devices.placement import must_be_written_on_host
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.graphs.recorder import awaited_by
from runnext.tensor.lowering.calls import Call
from runnext.tensor.lowering.programs import program_for
from runnext.tensor.lowering.templates import listed
from runnext.tensor.runtime import launch
from runnext.tensor.runtime.device_program import backend_for
from runnext.tensor.runtime.hazards import Hazards
from runnext.tensor.runtime.op_tasks import LAUNCH_COST
from runnext.tensor.runtime.transfers import needs_view_copy
from runnext.tensor.tensor import Tensor
from runnext_devices.cuda.discovery import CudaDevice
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.event import Event

_BYTE = np.dtype(np.uint8)


class Segment(NamedTuple):
    """Consecutive steps of a recording, and the program that does them all on a GPU, if any."""

    numbers: range
    run: "DeviceRun | None"


def segments_of(
    dispatcher: Dispatcher, recorded: Recorded, last_uses: Mapping[int, int]
) -> list[Segment]:
    """They cover all the steps, in order. A buffer with no last use outlives the replay."""
    segments, start = [], 0
    for device, group in groupby(recorded.steps, lambda step: step.fuses_on):
        steps, run = [*group], None
        end = start + len(steps)
        if device is not None and dispatcher.fuses_replays:
            made = [x for step in steps if not step.call.is_write for x in step.call.outputs]
            results = [x for x in made if last_uses.get(x.buffer, end) >= end]
            run = DeviceRun(dispatcher, recorded, device, steps, made, results)
        segments.append(Segment(range(start, end), run))
        start = end
    return segments


class DeviceRun:
    def __init__(
        self,
        dispatcher: Dispatcher,
        recorded: Recorded,
        device: StreamDevice,
        steps: list[CaptureStep],
        made: Sequence[View],
        results: Sequence[View],
    ) -> None:
        self.steps, self.device = steps, device
        self._dispatcher, self._results = dispatcher, results
        self._parameters = len(recorded.parameters)
        own = {x.buffer for x in made}
        self._alignments = used = dict[int, int]()  # of each input: its widest element, in any view
        for buffer, layout in chain(*[step.operands for step in steps]):
            if buffer not in own:
                used[buffer] = max(used.get(buffer, 1), layout.dtype.itemsize)
        targets = {x.buffer for step in steps for x in step.call.outputs}
        self.inputs = sorted(used, key=targets.__contains__)
        self._read = len(used.keys() - targets)  # so many of those come first, and are only read
        given = [*self.inputs, *[x.buffer for x in results]]
        numbers = {x: at for at, x in enumerate(dict.fromkeys([*given, *sorted(own)]))}
        calls = tuple(_renumbered(step.call, numbers) for step in steps)
        sizes = tuple(recorded.sizes[x] for x in numbers)
        # As inputs, results lend their blocks to no temporary. So few kernels have new addresses.
        self.program = program_for(calls, sizes, tuple(range(len(given))), (), False)
        self._kernels = _Kernels(self.program, steps, device, [x.layout.nbytes for x in results])
        self._scratch_bytes = sum(self.program.scratch)

    def issue(self, wholes: dict[int, Tensor]) -> bool:
        """Issue the run, and add its results to `wholes`, the tensor of each whole buffer.

        Returns False, with no op issued, if its ops have to go one by one.
        """
        dispatcher, device, scheduler = self._dispatcher, self.device, self._dispatcher.scheduler
        tensors = [wholes[x] for x in self.inputs]
        if not self._can_take(tensors):
            return False
        assert dispatcher.recorder is not None
        dispatcher.recorder.flush(device)
        new = [dispatcher.pending(x.layout, device) for x in self._results]
        bound = BoundOp(ops.COPY, tensors[: self._read], {}, tensors[self._read :])
        hazards = Hazards(scheduler, bound, device, new)
        _, outside = awaited_by(hazards, None, scheduler, scope_for_op(scheduler))
        # A submission fails as a whole, so it takes no input that may yet fail.
        if any(outside.values()) or not hazards.fit_easily(self._scratch_bytes):
            return False
        # The views of an argument count from its start, wherever that is in its storage.
        parts = zip(self.inputs, hazards.layouts, strict=True)
        spans = [(y.offset, y.nbytes) if x < self._parameters else (0, 0) for x, y in parts]
        targets = [x._storage.replicas[device] for x in new]
        kernel = _RunKernel(self._kernels, spans)
        start = partial(self._start, kernel, hazards.replicas, targets)
        launch.issue(scheduler, kernel.__name__, start, LAUNCH_COST, hazards)
        wholes.update(zip([x.buffer for x in self._results], new, strict=True))
        return True

    def _can_take(self, tensors: list[Tensor]) -> bool:
        device, written = self.device, tensors[self._read :]
        if device._is_retired or (RECORDINGS and recording_here()):
            return False
        for buffer, x in zip(self.inputs, tensors, strict=True):
            if x._storage.tapes or x._storage.is_exposed():
                return False
            if x._final_layout().offset % self._alignments[buffer]:
                return False
            if buffer >= self._parameters and needs_view_copy(x, device):
                return False
        if any(must_be_written_on_host(x, device) for x in written):
            return False
        # The program takes two buffers to lie apart, if it writes either.
        targets = {x._storage.history for x in written}
        return sum(x._storage.history in targets for x in tensors) == len(targets)

    def _start(
        self, kernel: "_RunKernel", inputs: list[Replica], targets: list[Replica]
    ) -> tuple[Event]:
        buffers, event = self.device.launch(
            kernel, [x.buffer for x in inputs], self._kernels.sizes, len(inputs) - self._read
        )
        for target, buffer in zip(targets, buffers, strict=True):
            target.buffer = buffer
        return (event,)


class _Kernels:
    """What all replays of one run share. Only the device's submission thread calls `run`."""

    def __init__(
        self, program: Program, steps: list[CaptureStep], device: StreamDevice, sizes: list[int]
    ) -> None:
        self.name, self.place = listed(x.call.op.name for x in steps), steps[0].site.place
        self.sizes = sizes  # of the results
        self._program = program
        self._scalars = [*chain(*[x.scalars for x in steps]), *program.constants]
        self._is_cuda = isinstance(device, CudaDevice)
        self._backend = backend_for(device)
        self._graphed: replaying.GraphedProgram | None = None

    def run(self, xp: Any, inputs: list[Any]) -> tuple[list[Any], int]:
        """The results' blocks and the number of launches. All memory is taken before the first."""
        program = self._program
        if self._is_cuda and len(program.kernels) >= replaying.MIN_KERNELS:
            if (graphed := self._graphed) is None:
                graphed = self._graphed = replaying.GraphedProgram(xp, program, self._scalars)
            scratch = xp.empty(graphed.scratch_bytes, np.uint8)  # first, to get its last place
            new = [xp.empty(size, np.uint8) for size in self.sizes]
            graphed.run([*inputs, *new], scratch)
            return new, graphed.launches
        new = [xp.empty(size, np.uint8) for size in (*self.sizes, *program.scratch)]
        launches = self._backend(xp, program, self.name, [*inputs, *new], self._scalars)
        return new[: len(self.sizes)], launches


class _RunKernel:
    """What the device calls. `spans` has the offset and the bytes of each input in its block."""

    def __init__(self, kernels: _Kernels, spans: list[tuple[int, int]]) -> None:
        self.__name__, self.launches = kernels.name, 0
        self._kernels, self._spans = kernels, spans

    def __call__(self, xp: Any, *blocks: Any) -> list[Any]:
        inputs = [
            xp.view_of(block, (nbytes,), _BYTE, (1,), offset) if offset else block
            for block, (offset, nbytes) in zip(blocks, self._spans, strict=True)
        ]
        try:
            new, self.launches = self._kernels.run(xp, inputs)
        except Exception as error:
            note_origin(error, self.__name__, self._kernels.place)
            raise
        return new


def _renumbered(call: Call, numbers: Mapping[int, int]) -> Call:
    """From 0, so that runs which are alike share a program."""

    def views(xs: Sequence[Any]) -> Any:
        return tuple([View(numbers[x.buffer], x.layout) if type(x) is View else x for x in xs])

    return call._replace(inputs=views(call.inputs), outputs=views(call.outputs), is_fused=True)
