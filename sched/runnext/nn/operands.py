"""From a user's arguments to tensors that the ops take, and from their results back."""

import operator
from typing import Any, TypeAlias

import numpy as np

from runnext.defaults import default_executor
from runnext.memory.ndarrays import SMALL_BYTES
from runnext.tensor import access
from runnext.tensor.constructors import make_tensor
from runnext.tensor.impl import TensorImpl
from runnext.tensor.readiness import waits_only_for_ops
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST
from runnext_devices.sync.awaiting import in_event_loop

Pair: TypeAlias = tuple[int, int]

_LAYOUTS = ("NHWC", "NCHW")


class Operands:
    """One call's arrays as tensors. If none was a tensor, its results are arrays as well."""

    def __init__(self, op_name: str, **named: Any) -> None:
        self.op_name = op_name
        ours = [x for x in named.values() if type(x) is Tensor]
        self._ours, self._are_plain = ours, not ours
        self._must_finish = False  # since it borrows an array, which may change after the call
        self._dispatcher = ours[0]._dispatcher if ours else default_executor()._dispatcher
        self.tensors: list[Any] = [self._tensor_of(x) for x in named.values()]
        self._names = list(named)

    def require_reals(self) -> list[Any]:
        for name, tensor in zip(self._names, self.tensors, strict=True):
            if tensor.dtype.kind not in "biuf":
                raise TypeError(f"{self.op_name} needs real numbers, but {name} is {tensor.dtype}")
        return self.tensors

    def in_native_order(self) -> list[Any]:
        return [x.astype(x.dtype.newbyteorder("="), copy=False) for x in self.require_reals()]

    def float_type(self) -> np.dtype[Any]:
        """That of the result. Integers give float32 if that holds them, and else float64."""
        dtype = np.result_type(*[tensor.dtype for tensor in self.require_reals()])
        return dtype if dtype.kind == "f" else np.result_type(dtype, np.float32)

    def working_type(self) -> np.dtype[Any]:
        """The dtype to compute in, which is never float16."""
        return np.result_type(self.float_type(), np.float32)

    def floats(self) -> list[Any]:
        dtype = self.working_type()
        return [tensor.astype(dtype, copy=False) for tensor in self.tensors]

    def deliver(self, result: Any) -> Any:
        """The result as the caller gets it: an array if no operand was a tensor."""
        if self._are_plain:
            return access.read_in_place(result)
        for future in access.unfinished(result) if self._must_finish else ():
            if not future._done:
                future._wait(None)
        return result

    def deliver_float(self, result: Any) -> Any:
        return self.deliver(result.astype(self.float_type(), copy=False))

    def _tensor_of(self, value: Any) -> Any:
        if type(value) is Tensor:
            return value
        if isinstance(value, TensorImpl):
            value = np.asarray(value)
        borrows = isinstance(value, np.ndarray) and (self._are_plain or self._waits_for(value))
        self._must_finish |= borrows
        return make_tensor(self._dispatcher, value, None, not borrows, None)

    def _waits_for(self, array: Any) -> bool:
        """Whether to borrow a large read-only array and wait for the op, rather than copy it."""
        return (
            array.nbytes > SMALL_BYTES
            and not array.flags.writeable
            and not in_event_loop()
            and all(tensor._device is HOST for tensor in self._ours)
            and waits_only_for_ops(self._ours)
        )


class ImageLayout:
    """The ops know NHWC alone. NCHW is a view of that, both ways, so it costs no copy."""

    def __init__(self, op_name: str, layout: str) -> None:
        self._op_name = op_name
        self.name = layout.strip().upper() if isinstance(layout, str) else layout
        if self.name not in _LAYOUTS:
            raise ValueError(f"layout must be 'NHWC' or 'NCHW', not {layout!r}")

    def to_nhwc(self, images: Any) -> Any:
        if images.ndim != 4:
            raise ValueError(
                f"{self._op_name} needs images of 4 dimensions ({self.name}), "
                f"but x has shape {images.shape}"
            )
        return images if self.name == "NHWC" else images.transpose(0, 2, 3, 1)

    def from_nhwc(self, images: Any) -> Any:
        return images if self.name == "NHWC" else images.transpose(0, 3, 1, 2)


def checked_int(name: str, value: Any, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def as_pair(name: str, value: Any) -> tuple[Any, Any]:
    """One value stands for both."""
    if not isinstance(value, list | tuple) and not np.ndim(value):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one value or a pair, not {value!r}")
    return value[0], value[1]


def int_pair(name: str, value: Any, least: int = 1) -> Pair:
    first, second = as_pair(name, value)
    return checked_int(name, first, least), checked_int(name, second, least)
