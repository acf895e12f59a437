"""The tensors that a wrapped function gets, which pass for arrays."""

import sys
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Storage
from runnext.tensor import access
from runnext.tensor.spec import TensorSpec
from runnext.tensor.tensor import Tensor
from runnext_devices.device import Device

if TYPE_CHECKING:
    from runnext.decorator.dispatcher import CallDispatcher

_FULL_READ_ONLY = 0x11C  # PyBUF_FULL_RO


class CallTensor(Tensor):
    __slots__ = ("_plain",)

    _dispatcher: "CallDispatcher"

    def __init__(
        self,
        dispatcher: "CallDispatcher",
        storage: Storage,
        device: Device,
        known: Layout | TensorSpec,
    ) -> None:
        super().__init__(dispatcher, storage, device, known)
        self._enlist()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, np.ndarray)` takes the same branch in the user's code.

        A library would go on to hand it to compiled code, so it is told the truth, and converts it.
        """
        is_theirs = self._dispatcher.authors.wrote(sys._getframe(1).f_globals)
        return np.ndarray if is_theirs else CallTensor

    @property
    def device(self) -> Any:
        return "cpu"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        array = super().__array__(dtype, copy)
        self._dispatcher.note_direct("asarray", [array])
        return array

    def __buffer__(self, flags: int) -> memoryview:
        """From Python 3.12, for `file.write`, `hashlib` and Cython."""
        # NumPy asks this way before it tries `__array__`, and would swallow an error or Ctrl-C.
        if flags == _FULL_READ_ONLY:
            raise TypeError(f"cannot make a memoryview of a {CallTensor.__name__}")
        return memoryview(self.__array__())

    def __repr__(self) -> str:
        value = access.peek(self)
        return repr(value if self._plain is None else self._plain)

    def _fresh_view(self, value: Array) -> Self:
        view = super()._fresh_view(value)
        view._enlist()
        return view

    def _enlist(self) -> None:
        self._plain: Array | None = None  # the array that it stands for, once there is one
        self._dispatcher.alive[id(self)] = self
        self._dispatcher.journal.tensors += 1

    def _as_plain(self) -> Array:
        """Once the call is over."""
        if self._plain is None:
            array = access.peek(self)
            if not self._final_layout().writeable:
                array = array.view()
                array.flags.writeable = False
            self._plain = array
        return self._plain
