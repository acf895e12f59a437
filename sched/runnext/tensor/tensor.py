"""`Tensor`: the face that makes a pending value look like a NumPy array."""

import operator
from collections.abc import Callable, Generator, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from runnext.core.future import Deferred, Future
from runnext.tensor import access, arranging, ops
from runnext.tensor.calls import NO_ROW, try_row
from runnext.tensor.functions import FUNCTIONS, METHODS
from runnext.tensor.handle import Handle
from runnext.tensor.opaque import call_opaque
from runnext.tensor.spec import TensorSpec, is_known
from runnext.tensor.transfers import replica_for
from runnext_devices.device import Device
from runnext_devices.event import Event

# They return Python values, so they only read, and nothing in the result is to be wrapped.
_READING_METHODS = frozenset({"item", "tolist", "tobytes", "tofile", "dump", "dumps"})


def _in_place(name: str) -> Callable[["Tensor", Any], Any]:
    inherited = getattr(NDArrayOperatorsMixin, name)

    def method(self: "Tensor", other: Any) -> Any:
        # A scalar is immutable, so Python falls back on the plain operator and rebinds.
        return NotImplemented if self._is_scalar() else inherited(self, other)

    return method


def _of_value(convert: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: convert(access.peek(self), *args)


def _attribute(name: str) -> property:
    return property(
        lambda self: call_opaque(self._dispatcher, getattr, (self, name)),
        lambda self, value: call_opaque(self._dispatcher, setattr, (self, name, value)),
    )


class Tensor(Handle, NDArrayOperatorsMixin):
    """An array whose value may not exist yet. Use it with plain NumPy code.

    Make one with `Executor.tensor`, `Executor.empty` or `Executor.zeros`.
    """

    __slots__ = ()

    @property
    def spec(self) -> TensorSpec:
        """What is known of the shape and dtype right now. Never waits."""
        return TensorSpec(self._shape_now(), self._dtype_now())

    @property
    def shape(self) -> tuple[int, ...]:
        shape: Any = self._shape_now()
        return shape if is_known(shape) else self._final_layout().shape

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = self._dtype_now()
        return self._final_layout().dtype if dtype is None else dtype

    @property
    def ndim(self) -> int:
        shape = self._shape_now()
        return len(self.shape if shape is None else shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return np.matrix_transpose(self)

    real = _attribute("real")
    imag = _attribute("imag")
    flat = _attribute("flat")

    @property
    def device(self) -> Device:
        return self._device

    @property
    def event(self) -> Event:
        """Settles when the writes issued so far have finished, or fails with their error."""
        return access.completion_event(self)

    def to(self, device: Device | str) -> "Tensor":
        """The same data, sent to `device`, where ops on the result will run."""
        target = self._dispatcher.devices.find(device)
        if target is self._device:
            return self
        replica_for(self._dispatcher.scheduler, self._storage, target, [])
        return Tensor(self._dispatcher, self._storage, target, self._layout or self._expected)

    def numpy(self, out: np.ndarray[Any, Any] | None = None) -> Any:
        """Wait for the value. Returns an array over the tensor's memory, a scalar, or `out`."""
        if out is None:
            return access.expose(self)
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        if out.shape != self.shape:
            raise ValueError(f"out has shape {out.shape}, but the tensor has {self.shape}")
        value = access.peek(self)
        access.settle_plain(out, to_write=True)
        np.copyto(out, value)
        return out

    def __await__(self) -> Generator[Any, None, Any]:
        yield from access.until_exposable(self)
        return self.numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        if copy or (dtype is not None and np.dtype(dtype) != self.dtype):
            return np.array(access.peek(self), dtype, copy=copy)
        return np.asarray(access.expose(self), copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        op = ops.ufunc_row(ufunc, method)
        result = NO_ROW if op is None else try_row(self._dispatcher, op, inputs, (), kwargs)
        return self._or_opaque(result, getattr(ufunc, method), inputs, kwargs)

    def __array_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        handler = FUNCTIONS.get(func)
        result = NO_ROW if handler is None else handler(self, args, kwargs)
        return self._or_opaque(result, func, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base" or not hasattr(np.ndarray, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if name in _READING_METHODS:
            return lambda *args, **kwargs: getattr(access.peek(self), name)(*args, **kwargs)
        if callable(getattr(np.ndarray, name)):
            return partial(self._call_method, name)
        return call_opaque(self._dispatcher, getattr, (self, name))

    def __getitem__(self, key: Any) -> Any:
        result = arranging.get_item(self, key)
        if result is NO_ROW:
            return call_opaque(self._dispatcher, operator.getitem, (self, key), may_write=False)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        self._or_opaque(arranging.set_item(self, key, value), operator.setitem, (self, key, value))

    def __len__(self) -> int:
        shape = self._shape_now()
        if shape and shape[0] is not None:
            return shape[0]
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> Any:
        return self._operate(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._operate(operator.ne, other)

    def __pow__(self, other: Any) -> Any:
        return self._operate(operator.pow, other)

    def __ipow__(self, other: Any) -> Any:
        if self._is_scalar():
            return NotImplemented
        return self._operate(operator.ipow, other, out=self)

    __iadd__ = _in_place("__iadd__")
    __isub__ = _in_place("__isub__")
    __imul__ = _in_place("__imul__")
    __itruediv__ = _in_place("__itruediv__")
    __ifloordiv__ = _in_place("__ifloordiv__")
    __imod__ = _in_place("__imod__")
    __ilshift__ = _in_place("__ilshift__")
    __irshift__ = _in_place("__irshift__")
    __iand__ = _in_place("__iand__")
    __ixor__ = _in_place("__ixor__")
    __ior__ = _in_place("__ior__")

    def __imatmul__(self, other: Any) -> Any:
        if np.ndim(other) >= 2 and np.shape(other)[-1] == np.shape(other)[-2] and self.ndim >= 2:
            return self.__array_ufunc__(np.matmul, "__call__", self, other, out=(self,))
        return call_opaque(self._dispatcher, operator.imatmul, (self, other))

    __bool__ = _of_value(bool)
    __int__ = _of_value(int)
    __float__ = _of_value(float)
    __complex__ = _of_value(complex)
    __index__ = _of_value(operator.index)
    __round__ = _of_value(round)
    __contains__ = _of_value(operator.contains)
    __format__ = _of_value(format)
    __str__ = _of_value(str)

    def __hash__(self) -> int:
        if not self._is_scalar():
            raise TypeError("unhashable type: 'Tensor'")
        return hash(access.peek(self))

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def __reduce__(self) -> Any:
        """Pickles as its value: an executor cannot travel."""
        return access.peek(self).__reduce__()

    def __repr__(self) -> str:
        writes = [work.done for work in self._storage.history.writes.copy()]
        if not all(future._done for future in writes):
            state = "pending"
        else:
            state = "failed" if any(future._exception is not None for future in writes) else "ready"
        return f"<Tensor {self.spec} on {self._device.name}, {state}>"

    def _bind(self, reader: Future[Any], inputs: list[Future[Any]]) -> Deferred:
        return access.TaskArgument(self, reader, inputs)

    def _is_scalar(self) -> bool:
        return not self._shape_now() and self._final_layout().scalar

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        handler = METHODS.get(name)
        args = (self, *args)
        result = NO_ROW if handler is None else handler(self, args, kwargs)
        return self._or_opaque(result, partial(_call_method, name), args, kwargs)

    def _operate(self, fn: Callable[[Any, Any], Any], other: Any, **out: Any) -> Any:
        result = try_row(self._dispatcher, ops.OPERATORS[fn], (self, other), (), out)
        return self._or_opaque(result, fn, (self, other))

    def _or_opaque(
        self,
        result: Any,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return call_opaque(self._dispatcher, fn, args, kwargs) if result is NO_ROW else result


def _call_method(name: str, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)
