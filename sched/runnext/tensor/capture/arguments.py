"""From the arguments of a replay to tensors with the layouts and the devices of the examples.

An argument with another layout is copied, so that one program serves every replay.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from runnext.memory.layout import Layout, axis_order
from runnext.tensor import access
from runnext.tensor.capture.steps import Parameter
from runnext.tensor.constructors import make_tensor
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.tensor import Tensor
from runnext_devices.registry import device_of

_NUMBERS = (int, float, complex, np.generic)


class Arguments:
    """The inputs of one replay. `written` has the numbers of the parameters that it writes."""

    __slots__ = ("_borrowed", "_copies", "originals", "tensors")

    def __init__(
        self,
        dispatcher: Dispatcher,
        parameters: Sequence[Parameter],
        arrays: Sequence[Any],
        written: Collection[int],
    ) -> None:
        # A write to a plain array has to reach it, and other arguments may be views of that one.
        borrows = bool(written) and any(type(arrays[x]) is not Tensor for x in written)
        self._borrowed: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []  # of written ones, with their originals
        self.tensors: list[Tensor] = []
        for parameter, x in zip(parameters, arrays, strict=True):
            if type(x) is not Tensor:
                x = _tensor_of(dispatcher, parameter, x, borrows)
                self._borrowed += [x] * borrows
            self.tensors.append(x)
        self.originals = [*self.tensors]
        for number, (name, wanted, device) in enumerate(parameters):
            original = x = self.tensors[number]
            layout = x._layout or x._final_layout()
            if number in written and not layout.writeable:
                kind = "a number" if layout.scalar else "read-only"
                advice = "; pass a 0-d array, or have the function add with `t = t + 1`"
                raise ValueError(
                    f"the argument {name} is {kind}, but the graph writes to it"
                    + advice * layout.scalar
                )
            if layout[:3] == wanted[:3] and x._device is device:
                continue
            if layout.shape != wanted.shape or layout.dtype.newbyteorder("=") != wanted.dtype:
                raise ValueError(
                    f"the argument {name} is {layout.shape} {layout.dtype}, "
                    f"but the graph was captured with {wanted.shape} {wanted.dtype}"
                )
            x = x.to(device)
            if layout.dtype != wanted.dtype or not wanted.has_strides(layout.strides):
                x = laid_out(x, wanted)
                self._copies += [(x, original)] * (number in written)
            self.tensors[number] = x

    def is_copied(self, number: int) -> bool:
        has_it = number < len(self.tensors)
        return has_it and self.tensors[number]._storage is not self.originals[number]._storage

    def finish(self) -> None:
        """Call it once the replay is issued.

        It writes copies back, and waits for borrowed arrays.
        """
        for copy, original in self._copies:
            original[...] = copy
        for tensor in self._borrowed:
            access.read_in_place(tensor)
            access.wait_for_readers(tensor._storage.history)


def laid_out(tensor: Any, layout: Layout) -> Any:
    """A copy with that dtype and that order of axes."""
    order = axis_order(layout.strides)
    if not order:
        return tensor.astype(layout.dtype)
    ordered = tensor.transpose(order).astype(layout.dtype, order="C")
    return ordered.transpose([*map(order.index, range(len(order)))])


def _tensor_of(dispatcher: Dispatcher, parameter: Parameter, value: Any, borrows: bool) -> Any:
    if isinstance(value, np.ndarray):
        return make_tensor(dispatcher, value, None, not borrows, None)
    if isinstance(value, _NUMBERS) and not parameter.layout.shape:
        # As in any op, a Python number yields to the dtype.
        dtype = np.result_type(
            value, *[parameter.layout.dtype] * (not isinstance(value, np.generic))
        )
        return dispatcher.own(np.array(value, dtype)[()])
    if device_of(value) is not None:
        copy = make_tensor(dispatcher, value, None, True, None)
        return copy._view(copy._final_layout()._replace(writeable=False))  # a write would be lost
    raise ValueError(
        f"the argument {parameter.name} is a {type(value).__name__}, "
        "but the graph was captured with an array"
    )
