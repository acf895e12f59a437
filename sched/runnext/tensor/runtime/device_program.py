"""Running the ops of an `OpList` on a stream device, as one submission with one event."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from runnext.backends import reference
from runnext.backends.cuda import launching
from runnext.tensor.bound_op import note_origin
from runnext.tensor.call_site import CallSite, user_frame
from runnext.tensor.lowering.op_list import OpList
from runnext.tensor.lowering.templates import name_of, program_of
from runnext_devices.cuda.discovery import CudaDevice
from runnext_devices.device import Device
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.event import Event


class DeviceProgram:
    """Ops are added to its `op_list`, and `launch` then hands them all to the device."""

    def __init__(self, device: StreamDevice) -> None:
        self.op_list = OpList(device)
        self._device = device
        self._site = CallSite(user_frame(2))  # of its first op
        self._launch: Any = None

    def launch(self) -> tuple[Event]:
        """Call it once the inputs have been launched. It may be repeated after Ctrl-C."""
        if self._launch is None:
            op_list = self.op_list.frozen or self.op_list
            written, results = op_list.written_inputs(), op_list.live_results()
            inputs = sorted(op_list.inputs, key=written.__contains__)
            launch = self._device._prepare(
                _ProgramKernel(op_list, tuple(inputs), tuple(results), self._site),
                [op_list.inputs[number].buffer for number in inputs],
                [op_list.sizes[number] for number in results],
                len(written),
            )
            for replica, buffer in zip(results.values(), launch.outputs, strict=True):
                replica.buffer = buffer
            self._launch = launch
        self._device._submit(self._launch)
        return (self._launch.event,)


class _ProgramKernel:
    """What the device calls on its submission thread, so that compiling holds up no caller."""

    def __init__(
        self, op_list: OpList, inputs: tuple[int, ...], results: tuple[int, ...], site: CallSite
    ) -> None:
        self.__name__ = name_of(op_list.rows)
        self.launches = 0
        self._rows = op_list.rows
        self._sizes = tuple(op_list.sizes)
        self._inputs = inputs
        self._results = results
        self._site = site
        self._run = backend_for(op_list.device)

    def __call__(self, xp: Any, *blocks: Any) -> list[Any]:
        try:
            templates, buffers, given, _ = zip(*self._rows, strict=True) if self._rows else [()] * 4
            program = program_of(
                templates, buffers, self._sizes, self._inputs, self._results, False
            )
            sizes = [self._sizes[number] for number in self._results]
            # All memory is taken first, so the device can evict and try again with no harm done.
            new = [xp.empty(size, np.uint8) for size in (*sizes, *program.scratch)]
            scalars = [*chain(*given, program.constants)]
            self.launches = self._run(xp, program, self.__name__, [*blocks, *new], scalars)
        except Exception as error:
            note_origin(error, self.__name__, self._site.place)
            raise
        return new[: len(sizes)]


def backend_for(device: Device) -> Callable[..., int]:
    """What runs a program there, and returns its number of launches."""
    return launching.run if isinstance(device, CudaDevice) else reference.run
