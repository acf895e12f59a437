"""Running a region on a device: its arrays are sent, and what it makes or writes comes home."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runnext.graph.ir import View
from runnext.memory.layout import Array, address, extent
from runnext.memory.plain import Span
from runnext.regions.options import Options
from runnext.tensor import access
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.graphs.calls import Call


class DeviceLauncher:
    """It takes the same blocks as a `Launcher`: those of its inputs, and then of its `results`."""

    def __init__(
        self, calls: Sequence[Call], inputs: int, results: Sequence[int], options: Options
    ) -> None:
        self._calls, self._results, self._options = calls, results, options
        self._inputs = inputs
        self._spans: dict[int, tuple[int, int]] = {}  # of the inputs that are used
        last_uses = {}
        for number, call in enumerate(calls):
            for buffer, layout in (x for x in (*call.inputs, *call.outputs) if type(x) is View):
                if buffer < inputs:
                    (low, high), known = extent(layout), self._spans.get(buffer, extent(layout))
                    self._spans[buffer] = min(low, known[0]), max(high, known[1])
                elif buffer not in results:
                    last_uses[buffer] = number
        self._dying: dict[int, list[int]] = {}  # by call
        for buffer, number in last_uses.items():
            self._dying.setdefault(number, []).append(buffer)
        self._written = {x: None for call in calls for x in call.outputs if x.buffer < inputs}

    def run(self, blocks: Sequence[Array], scalars: Sequence[Any]) -> None:
        dispatcher = self._options.executor._dispatcher
        device = dispatcher.devices.find(self._options.device or "")
        memory, tensors, numbers = {}, {}, iter(scalars)
        for buffer, (low, high) in self._spans.items():
            start, is_written = (
                address(blocks[buffer]),
                any(x.buffer == buffer for x in self._written),
            )
            span = np.asarray(Span(blocks[: self._inputs], start + low, start + high, is_written))
            memory[buffer] = span
            tensors[buffer] = dispatcher.own(span.copy() if is_written else span, device)

        def operand(x: Any) -> Any:
            return tensors[x.buffer]._view(self._layout(x)) if type(x) is View else next(numbers)

        for number, call in enumerate(self._calls):
            inputs, outs = [*map(operand, call.inputs)], call.outputs * call.is_write
            bound = BoundOp(call.op, inputs, dict(call.params), [*map(operand, outs)])
            made = dispatcher.dispatch(bound)
            if not call.is_write:
                made = made if type(made) is tuple else (made,)
                tensors.update(zip([x.buffer for x in call.outputs], made, strict=True))
            for buffer in self._dying.get(number, ()):  # which the device then need not keep
                del tensors[buffer]
        targets = [
            *blocks[self._inputs :],
            *[self._layout(x).view(memory[x.buffer]) for x in self._written],
        ]
        sources = [*[tensors[buffer] for buffer in self._results], *map(operand, self._written)]
        # All are read first, so that a failure of the device leaves no array half written.
        for target, value in zip(targets, [*map(access.read_in_place, sources)], strict=True):
            target[...] = value

    def _layout(self, view: View) -> Any:
        low, _ = self._spans.get(view.buffer, (0, 0))
        return view.layout._replace(offset=view.layout.offset - low)
