"""Issuing a region's calls to a device without waiting. The results stay in the `DeviceCache`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runnext.graph.ir import Scalar, View
from runnext.memory.layout import Array, address, extent
from runnext.regions.device_cache import DeviceCache, owner_of
from runnext.regions.launching import convert
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.lowering.calls import Call, Number
from runnext.tensor.lowering.programs import lowered


class DeviceLauncher:
    """It takes the same blocks as a `Launcher`: those of its inputs, and then of its `results`."""

    def __init__(
        self, calls: Sequence[Call], sizes: Sequence[int], inputs: int, results: Sequence[int]
    ) -> None:
        self._calls, self._results = calls, results
        self._inputs = inputs
        self._scalars = _scalars_of(calls, sizes)
        self._spans: dict[int, tuple[int, int]] = {}  # of the inputs whose elements are used
        last_uses = {}
        for number, call in enumerate(calls):
            for buffer, layout in (x for x in (*call.inputs, *call.outputs) if type(x) is View):
                if buffer < inputs and layout.nbytes:
                    (low, high), known = extent(layout), self._spans.get(buffer, extent(layout))
                    self._spans[buffer] = min(low, known[0]), max(high, known[1])
                elif buffer >= inputs and buffer not in results:
                    last_uses[buffer] = number
        self._dying: dict[int, list[int]] = {}  # by call
        for buffer, number in last_uses.items():
            self._dying.setdefault(number, []).append(buffer)
        self._written = {
            x: None for call in calls for x in call.outputs if x.buffer < inputs and x.layout.nbytes
        }

    def run(self, blocks: Sequence[Array], scalars: Sequence[Any], cache: DeviceCache) -> None:
        for slot, dtype in self._scalars:  # as an op that raised would leave the region half done
            convert(scalars[slot], dtype)
        dispatcher = cache.begin_region()
        tensors, shifts = self._place_inputs(blocks, cache)
        numbers = iter(scalars)

        def operand(x: Any) -> Any:
            if type(x) is not View:
                return next(numbers)
            if x.buffer < self._inputs and not x.layout.nbytes:
                return cache.tensor_of(np.empty(0, np.uint8))._view(x.layout._replace(offset=0))
            return tensors[x.buffer]._view(_shifted(x, shifts.get(x.buffer, 0)))

        for number, call in enumerate(self._calls):
            inputs, outs = [*map(operand, call.inputs)], call.outputs * call.is_write
            bound = BoundOp(call.op, inputs, dict(call.params), [*map(operand, outs)])
            made = dispatcher.dispatch(bound)
            if not call.is_write:
                made = made if type(made) is tuple else (made,)
                tensors.update(zip([x.buffer for x in call.outputs], made, strict=True))
            for buffer in self._dying.get(number, ()):  # which the device then need not keep
                del tensors[buffer]
        results = [tensors[buffer] for buffer in self._results]
        cache.adopt(zip(blocks[self._inputs :], results, strict=True))
        # Two maps of one file share memory, though not addresses.
        may_be_mapped = any(owner_of(blocks[x.buffer]).base is not None for x in self._written)
        if may_be_mapped or not cache.may_defer:
            cache.flush()

    def _place_inputs(
        self, blocks: Sequence[Array], cache: DeviceCache
    ) -> tuple[dict[int, Any], dict[int, int]]:
        """For each input, the tensor that mirrors it, and the offset at which it starts there."""
        starts = {buffer: address(blocks[buffer]) for buffer in self._spans}
        spans = {x: (starts[x] + low, starts[x] + high) for x, (low, high) in self._spans.items()}
        cache.admit([(blocks[buffer], *span) for buffer, span in spans.items()])
        mirrors: dict[int, Any] = {buffer: cache.find(*span) for buffer, span in spans.items()}
        shifts = {buffer: starts[buffer] - mirror.low for buffer, mirror in mirrors.items()}
        for x in self._written:
            mirrors[x.buffer].will_write(_shifted(x, shifts[x.buffer]))
        return {buffer: mirror.tensor for buffer, mirror in mirrors.items()}, shifts


def _scalars_of(calls: Sequence[Call], sizes: Sequence[int]) -> set[Scalar]:
    """The slots that are bound as it runs, with the dtypes that they have to fit."""
    takers = [call for call in calls if Number in map(type, call.inputs)]
    slots = sum(type(x) is Number for call in takers for x in call.inputs)
    nodes = lowered(takers, sizes).nodes
    return {x for node in nodes for x in node.inputs if type(x) is Scalar and x.slot < slots}


def _shifted(view: View, shift: int) -> Any:
    return view.layout._replace(offset=view.layout.offset + shift)
