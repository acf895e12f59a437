"""What a recording leaves: ops on numbered buffers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from runnext.graph.ir import View
from runnext.memory.layout import Layout
from runnext.tensor.call_site import CallSite
from runnext.tensor.capture.structure import Structure
from runnext.tensor.lowering.calls import Call
from runnext.tensor.tensor import Tensor
from runnext_devices.device import Device
from runnext_devices.streams.device import StreamDevice


class CaptureStep(NamedTuple):
    """One recorded op."""

    call: Call
    scalars: tuple[Any, ...]
    moves: tuple[Device | None, ...]  # for each view, where `to` has put it; empty if none
    site: CallSite
    errstate: Mapping[str, Any]  # what the function has set; the rest is as at the replay
    seconds: float  # by the op table
    may_fail: bool  # on its values
    fuses_on: StreamDevice | None  # the GPU that it runs on, if it is part of a kernel there

    @property
    def operands(self) -> list[View]:
        """The views that it needs."""
        call = self.call
        return [x for x in call.inputs + call.outputs * call.is_write if type(x) is View]


class Parameter(NamedTuple):
    """An array among the arguments."""

    name: str
    layout: Layout  # dense, and in the machine's byte order
    device: Device


class Output(NamedTuple):
    """An array in the function's result."""

    view: View  # of a buffer that a step makes
    device: Device
    is_moved: bool


class Recorded(NamedTuple):
    """A whole recording. Its first buffers are the parameters."""

    steps: list[CaptureStep]
    sizes: list[int]  # the bytes of each buffer that a step makes
    parameters: list[Parameter]
    reached: dict[int, Tensor]  # by buffer: the whole of each storage that is no argument
    constants: dict[int, Tensor]
    written: frozenset[int]  # among the parameters and those reached
    outputs: list[Output]
    result: Structure
    is_on_host: bool
