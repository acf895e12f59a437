"""Replaying op by op, just as the function would issue them, except for runs that a GPU fuses."""

from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from runnext.graph.ir import View
from runnext.ops.float_errors import own_errstate
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.call_site import CallSite
from runnext.tensor.capture.arguments import laid_out
from runnext.tensor.capture.device_runs import segments_of
from runnext.tensor.capture.steps import CaptureStep, Recorded
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.tensor import Tensor
from runnext_devices.device import Device

_CALL = (lambda fn, *args: fn(*args)).__code__


class Stepwise:
    """The replay for GPUs, gradient tapes, race mode and inputs that overlap."""

    def __init__(self, dispatcher: Dispatcher, recorded: Recorded) -> None:
        self._dispatcher, self._recorded = dispatcher, recorded
        at_site = cache(_calling_from)
        self._callers = [at_site(step.site) for step in recorded.steps]
        self._last_uses = last_uses = {
            x.buffer: number
            for number, step in enumerate(recorded.steps)
            for x in (*step.operands, *step.call.outputs)
        }
        for output in recorded.outputs:
            last_uses.pop(output.view.buffer, None)
        self._dying: dict[int, list[int]] = {}  # by step
        for buffer, number in last_uses.items():
            self._dying.setdefault(number, []).append(buffer)
        self.segments = segments_of(dispatcher, recorded, last_uses)

    def issue(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        recorded = self._recorded
        wholes = {**dict(enumerate(arguments)), **recorded.reached, **recorded.constants}
        # A buffer is dropped after its last use, so that it takes no memory from then on.
        for numbers, run in self.segments:
            if run is not None and run.issue(wholes):
                for buffer in run.inputs:
                    if self._last_uses.get(buffer, -1) in numbers:
                        del wholes[buffer]
                continue
            for number in numbers:
                self._issue(recorded.steps[number], self._callers[number], wholes)
                for buffer in self._dying.get(number, ()):
                    del wholes[buffer]
        outputs = [self._tensor(wholes, x.view, None) for x in recorded.outputs]
        return [
            y.to(x.device) if x.is_moved else y
            for x, y in zip(recorded.outputs, outputs, strict=True)
        ]

    def _issue(
        self, step: CaptureStep, caller: Callable[..., Any], wholes: dict[int, Tensor]
    ) -> None:
        call, moves, scalars = step.call, iter(step.moves), iter(step.scalars)
        operands = [
            self._tensor(wholes, x, next(moves, None)) if type(x) is View else next(scalars)
            for x in call.inputs + call.outputs * call.is_write
        ]
        count = len(call.inputs)
        bound = BoundOp(call.op, operands[:count], dict(call.params), operands[count:])
        if step.errstate:
            made = _under(step.errstate, caller, self._dispatcher.dispatch, bound)
        else:
            made = caller(self._dispatcher.dispatch, bound)
        if not call.is_write:
            for view, x in zip(call.outputs, made if type(made) is tuple else [made], strict=True):
                is_as_recorded = view.layout.has_strides(x._final_layout().strides)
                wholes[view.buffer] = x if is_as_recorded else laid_out(x, view.layout)

    def _tensor(self, wholes: dict[int, Tensor], view: View, device: Device | None) -> Tensor:
        (buffer, layout), whole = view, wholes[view.buffer]
        if buffer < len(self._recorded.parameters):  # which may be a part of its storage
            layout = layout._replace(offset=layout.offset + whole._final_layout().offset)
        return Tensor(self._dispatcher, whole._storage, device or whole._device, layout)


@own_errstate
def _under(errstate: Any, fn: Callable[..., Any], *args: Any) -> Any:
    with np.errstate(**errstate):
        return fn(*args)


def _calling_from(site: CallSite) -> Callable[..., Any]:
    """A function whose frame is on that line, where errors, warnings and traces will look."""
    file, line = site.place
    code = _CALL.replace(co_filename=file, co_firstlineno=line, co_name="<replay>")
    return FunctionType(code, site.globals)
