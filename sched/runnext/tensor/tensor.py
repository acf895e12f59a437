"""`Tensor`: the class that makes a pending value look like a NumPy array.

A frame that may raise a tensor's stored error drops its references to tensors first, by `del` or
`without_cycle`. Otherwise the error, its traceback and the tensor would keep each other alive.
"""

import operator
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial
from importlib import import_module
from math import prod, trunc
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from runnext import ops
from runnext.core.lowlevel import Dependency, Future, without_cycle
from runnext.ops.spec import TensorSpec, is_known
from runnext.tensor import access, shuffling, small_ops
from runnext.tensor.bound_device import bind_device, resolve_device
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.handlers import views
from runnext.tensor.handlers.binding import try_op
from runnext.tensor.handlers.fallback import call_fallback
from runnext.tensor.handlers.mutating_functions import function_may_write, method_may_write
from runnext.tensor.handlers.table import FUNCTIONS, METHODS
from runnext.tensor.impl import STORED_FIELDS, OpenGraph, TensorImpl
from runnext.tensor.interop import interchange
from runnext.tensor.method_factories import (
    ReadOnlyFlags,
    array_attribute,
    binary_operator,
    in_place_operator,
    number_method,
    operator_pair,
    reading_method,
    reduction_method,
)
from runnext.tensor.runtime.transfers import send_ahead
from runnext_devices.device import Device
from runnext_devices.sync.event import Event

if TYPE_CHECKING:
    from runnext.tensor.dispatch import Dispatcher

# These methods only read, and return Python values that are not to be wrapped in tensors.
_READING_METHODS = frozenset({"item", "tolist", "tobytes", "tofile", "dump", "dumps"})
_SCALAR_METHODS = frozenset({"is_integer", "as_integer_ratio", "bit_count"})
# These would act on a temporary array and leave the tensor as it was, so tensors lack them.
_OF_THE_ARRAY_OBJECT = frozenset({"base", "resize", "setflags"})


class Tensor(TensorImpl, NDArrayOperatorsMixin):
    """An array whose value may not exist yet. Use it with plain NumPy code.

    Make one with `Executor.tensor`, `Executor.empty` or `Executor.zeros`, or with the functions of
    `runnext.array_api`. Do not call this class yourself.

    A tensor has the operators, indexing and methods of `numpy.ndarray`, and NumPy's functions
    accept it. Most of them return a new tensor at once, and the executor computes its value in the
    background. The rest wait for their operands. Either way the result is what NumPy would give.

    `numpy()`, `await tensor`, `float(tensor)`, `bool(tensor)` and `str(tensor)` wait for the value;
    `repr(tensor)` does not. An error of shape or type is raised by the call that makes it. An error
    that depends on values, such as an index out of bounds, is raised where the result is read.
    """

    __slots__ = ()

    @property
    def spec(self) -> TensorSpec:
        """What is known of the shape and dtype right now, with None for the rest. Never waits."""
        return TensorSpec(self._shape_now(), self._dtype_now())

    @property
    @without_cycle
    def shape(self) -> tuple[int, ...]:
        """The length of each axis. It waits only if one depends on values, as for `t[t > 0]`."""
        shape: Any = self._shape_now()
        return shape if is_known(shape) else self._final_layout().shape

    @property
    @without_cycle
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements. It waits only if that is not known yet."""
        dtype = self._dtype_now()
        return self._final_layout().dtype if dtype is None else dtype

    @property
    @without_cycle
    def ndim(self) -> int:
        """The number of axes. It waits only if that is not known yet."""
        shape = self._shape_now()
        return len(self.shape if shape is None else shape)

    @property
    @without_cycle
    def size(self) -> int:
        """The number of elements. It waits only if `shape` does."""
        return prod(self.shape)

    @property
    @without_cycle
    def itemsize(self) -> int:
        """The size of one element in bytes."""
        return self.dtype.itemsize

    @property
    @without_cycle
    def nbytes(self) -> int:
        """The size of all the elements in bytes."""
        return self.size * self.itemsize

    @property
    @without_cycle
    def T(self) -> Any:
        """A view with the axes in reverse order."""
        return self.transpose()

    @property
    @without_cycle
    def mT(self) -> Any:
        """A view with the last two axes swapped. Raises `ValueError` if there are fewer."""
        return np.matrix_transpose(self)

    @property
    def flags(self) -> Any:
        """The flags of the array that `numpy()` would give, read-only. It waits as that does."""
        return ReadOnlyFlags(access.export(self).flags)

    real = array_attribute("real")
    imag = array_attribute("imag")
    flat = array_attribute("flat")

    @property
    def device(self) -> Device:
        """The device that ops on this tensor run on. It prints as its name, such as `cuda:0`.

        It also remembers the tensor's executor, so `runnext.array_api.zeros(3, device=t.device)`
        makes a tensor of that executor. Compare devices with `==`, which ignores the executor.
        """
        return bind_device(self._dispatcher, self._device)

    @property
    def event(self) -> Event:
        """An `Event` that is done once the writes issued so far have finished.

        If one of them fails, the event fails with its error. Asking for it starts any deferred ops.
        """
        return access.completion_event(self)

    def to(self, device: Device | str) -> "Tensor":
        """Start sending the data to `device`, and return a tensor whose ops run there.

        The result is not a copy: a write through either tensor is seen by both.

        `device` is a name such as `"cuda:0"`, or a `Device`. Raises `DeviceError` if the tensor's
        executor has no such device, or if the device has failed.
        """
        if isinstance(device, Device) and device._unwrapped() is self._device:
            return self
        return self._on(self._dispatcher, self._dispatcher.devices.find(device))

    def to_device(self, device: Device | str, /, *, stream: Any = None) -> "Tensor":
        """Return a copy on `device`, or the same data if it is there already. Does not wait.

        This is the array API standard's method. Unlike `to`, it gives an independent copy. If
        `device` is another tensor's `device`, the result belongs to that tensor's executor.

        `stream` must be None, because runnext chooses and orders streams itself; anything else
        raises `ValueError`. Raises `DeviceError` as `to` does.
        """
        if stream is not None:
            raise ValueError("runnext chooses its own streams, so stream must be None")
        moved = self._on(*resolve_device(device, self._dispatcher))
        return moved if moved._device is self._device else moved.copy("K")

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """Return `runnext.array_api`. Raises `ValueError` for a revision that it does not cover."""
        # The one upward import. The namespace needs the default executor, so it lies above tensors,
        # and naming it only here also keeps it out of the time that `import runnext` takes.
        namespace = import_module("runnext.array_api")
        if api_version is not None and api_version not in namespace.API_VERSIONS:
            known = ", ".join(namespace.API_VERSIONS)
            raise ValueError(f"api_version must be None or one of {known}, not {api_version!r}")
        return namespace

    def cupy(self) -> Any:
        """Wait for the value, and return a copy of it as a CuPy array.

        The copy is on the tensor's own card, or on `"cuda:0"` for a tensor that is on the CPU.
        Raises `DeviceError` if there is no such card, and `TypeError` for a dtype that CuPy lacks.
        """
        return interchange.to_device_array(self)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Wait for the value, and export it for another library's `from_dlpack`.

        A tensor on a CUDA card exports a copy on that card, so `copy=False` raises `BufferError`;
        `dl_device=(1, 0)` asks for it on the CPU instead. Any other tensor exports its own memory
        on the CPU, as `numpy()` does. The parameters are those of the DLPack protocol.
        """
        return interchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Return DLPack's device type and number for what `__dlpack__` exports by default."""
        return interchange.dlpack_device(self)

    @without_cycle
    def numpy(self, out: np.ndarray[Any, Any] | None = None) -> Any:
        """Wait for the value, and return it as a NumPy array, or as a scalar where NumPy would.

        Without `out`, the array is the tensor's own memory, so a write to it changes the tensor.
        The call therefore also waits for the ops and tasks that still have to read the tensor.

        With `out`, an array of the same shape, the value is copied into `out`, which is returned.
        Raises `TypeError` if that is no array, and `ValueError` if it has another shape.

        If an op that the value depends on has failed, its error is raised here.
        """
        if out is None:
            return access.export(self)
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        if out.shape != self.shape:
            raise ValueError(f"out has shape {out.shape}, but the tensor has {self.shape}")
        value = access.read(self)
        self._dispatcher.synchronize(out, to_write=True)
        np.copyto(out, value)
        return out

    def __await__(self) -> Generator[Any, None, Any]:
        """`await tensor` gives what `numpy()` does, without blocking the event loop."""
        yield from access.until_exportable(self)
        try:
            return self.numpy()
        finally:
            del self  # the traceback holds this frame

    @without_cycle
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        return access.convert(self, dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if not kwargs and method == "__call__":
            if not isinstance(self._cached_in, OpenGraph):
                result = small_ops.ufunc_call(ufunc, self, inputs)
                if result is not NOT_HANDLED:
                    return result
            op, recorder = ops.ufunc_op(ufunc, method), self._dispatcher.recorder
            if op and recorder and (result := recorder.repeat(op, self, inputs)) is not None:
                return result
        try:
            return self._call_ufunc(ufunc, method, inputs, kwargs)
        finally:
            del self, inputs, kwargs  # the traceback holds this frame

    @without_cycle
    def _call_ufunc(
        self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        op = ops.ufunc_op(ufunc, method)
        result = NOT_HANDLED if op is None else try_op(self._dispatcher, op, inputs, (), kwargs)
        if result is not NOT_HANDLED:
            return result
        writes = method == "at" or "out" in kwargs
        fn = ufunc if method == "__call__" else getattr(ufunc, method)
        return call_fallback(self._dispatcher, fn, inputs, kwargs, may_write=writes)

    @without_cycle
    def __array_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        handler = FUNCTIONS.get(func)
        result = NOT_HANDLED if handler is None else handler(self, args, kwargs)
        if result is not NOT_HANDLED:
            return result
        writes = function_may_write(func, args, kwargs)
        return call_fallback(self._dispatcher, func, args, kwargs, may_write=writes)

    def __getattr__(self, name: str) -> Any:
        """Fills in lazily stored fields, and gives the rest of `ndarray`'s interface."""
        if name in STORED_FIELDS:
            self._store()
            return object.__getattribute__(self, name)
        if name in _READING_METHODS or (name in _SCALAR_METHODS and self._is_scalar()):
            return partial(self._call_reader, name)
        if name == "__numpy_dtype__" and not self._is_scalar():
            # NumPy would go on to `dtype`, and a library would take its output for a type.
            raise TypeError(
                "a tensor is not a dtype; pass t.dtype for its type, "
                "or t.numpy() for an array to write to"
            )
        if name.startswith("_") or name in _OF_THE_ARRAY_OBJECT or not hasattr(np.ndarray, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if callable(getattr(np.ndarray, name)):
            return partial(self._call_method, name)
        return call_fallback(self._dispatcher, getattr, (self, name), name=name)

    def __getitem__(self, key: Any) -> Any:
        result = small_ops.get_item(self, key)
        try:
            return self._get_item(key) if result is NOT_HANDLED else result
        finally:
            del self, key  # the traceback holds this frame

    @without_cycle
    def _get_item(self, key: Any) -> Any:
        result = views.get_item(self, key)
        if result is NOT_HANDLED:
            return call_fallback(self._dispatcher, operator.getitem, (self, key), may_write=False)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        if small_ops.set_element(self, key, value) is not NOT_HANDLED:
            return
        if type(key) is int and shuffling.is_own_row(self, value):
            shuffling.refuse_shuffle(sys._getframe().f_back)
        if views.set_item(self, key, value) is NOT_HANDLED:
            call_fallback(self._dispatcher, operator.setitem, (self, key, value))

    def __len__(self) -> int:
        shuffling.note_length(sys._getframe().f_back)
        shape = self._shape_now()
        if shape and shape[0] is not None:
            return shape[0]
        try:
            return self._final_length()
        finally:
            del self  # the traceback holds this frame

    @without_cycle
    def _final_length(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    @without_cycle
    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> Any:
        return self._operate(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._operate(operator.ne, other)

    def __pow__(self, other: Any) -> Any:
        return self._operate(operator.pow, other)

    def __rpow__(self, other: Any) -> Any:
        """For a scalar exponent NumPy's operator rounds differently from its ufunc."""
        result = NOT_HANDLED
        if self._is_scalar():
            result = try_op(self._dispatcher, ops.OPERATORS[operator.pow], (other, self))
        return super().__rpow__(other) if result is NOT_HANDLED else result

    def __ipow__(self, other: Any) -> Any:
        if self._is_scalar():
            return NotImplemented
        return self._operate(operator.ipow, other, out=self)

    __add__, __radd__ = operator_pair(np.add, operator.add)
    __sub__, __rsub__ = operator_pair(np.subtract, operator.sub)
    __mul__, __rmul__ = operator_pair(np.multiply, operator.mul)
    _matmul, __rmatmul__ = operator_pair(np.matmul, operator.matmul)
    __truediv__, __rtruediv__ = operator_pair(np.divide, operator.truediv)
    __floordiv__, __rfloordiv__ = operator_pair(np.floor_divide, operator.floordiv)
    __mod__, __rmod__ = operator_pair(np.remainder, operator.mod)
    __divmod__, __rdivmod__ = operator_pair(np.divmod, divmod)
    __lshift__, __rlshift__ = operator_pair(np.left_shift, operator.lshift)
    __rshift__, __rrshift__ = operator_pair(np.right_shift, operator.rshift)
    __and__, __rand__ = operator_pair(np.bitwise_and, operator.and_)
    __xor__, __rxor__ = operator_pair(np.bitwise_xor, operator.xor)
    __or__, __ror__ = operator_pair(np.bitwise_or, operator.or_)
    __lt__ = binary_operator(np.less, operator.lt)
    __le__ = binary_operator(np.less_equal, operator.le)
    __gt__ = binary_operator(np.greater, operator.gt)
    __ge__ = binary_operator(np.greater_equal, operator.ge)

    __iadd__ = in_place_operator(np.add)
    __isub__ = in_place_operator(np.subtract)
    __imul__ = in_place_operator(np.multiply)
    __itruediv__ = in_place_operator(np.divide)
    __ifloordiv__ = in_place_operator(np.floor_divide)
    __imod__ = in_place_operator(np.remainder)
    __ilshift__ = in_place_operator(np.left_shift)
    __irshift__ = in_place_operator(np.right_shift)
    __iand__ = in_place_operator(np.bitwise_and)
    __ixor__ = in_place_operator(np.bitwise_xor)
    __ior__ = in_place_operator(np.bitwise_or)

    def __matmul__(self, other: Any) -> Any:
        result = small_ops.matmul(self, other)
        return self._matmul(other) if result is NOT_HANDLED else result

    def __imatmul__(self, other: Any) -> Any:
        if np.ndim(other) >= 2 and np.shape(other)[-1] == np.shape(other)[-2] and self.ndim >= 2:
            return self.__array_ufunc__(np.matmul, "__call__", self, other, out=(self,))
        return call_fallback(self._dispatcher, operator.imatmul, (self, other))

    sum, mean, var, std = map(reduction_method, ("sum", "mean", "var", "std"))
    min, max, any, all = map(reduction_method, ("min", "max", "any", "all"))

    __bool__ = reading_method(bool)
    __int__ = reading_method(int)
    __float__ = number_method(float)
    __complex__ = number_method(complex)
    __index__ = reading_method(operator.index)
    __trunc__ = reading_method(trunc)
    __round__ = reading_method(round)
    __contains__ = reading_method(operator.contains)
    __format__ = reading_method(format)
    __str__ = reading_method(str)
    __bytes__ = reading_method(bytes)

    def __hash__(self) -> int:
        if not self._is_scalar():
            raise TypeError("unhashable type: 'Tensor' (to await several, use Executor.gather)")
        return hash(access.read(self))

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def __reduce__(self) -> Any:
        """Pickles as its value: an executor cannot travel."""
        return access.read(self).__reduce__()

    def __repr__(self) -> str:
        writes = [work.done for work in [*self._storage.history.writes]]
        if not all(future._done for future in writes):
            state = "pending"
        else:
            state = "failed" if any(future._exception is not None for future in writes) else "ready"
        return f"<Tensor {self.spec} on {self._device.name}, {state}>"

    def _bind(self, reader: Future[Any], inputs: list[Future[Any]]) -> Dependency:
        return access.TaskArgument(self, reader, inputs)

    def _unfinished(self) -> list[Future[Any]]:
        return access.unfinished(self)

    def _on(self, dispatcher: "Dispatcher", device: Device) -> "Tensor":
        """The same storage, for that executor's ops on that device."""
        if device is self._device and dispatcher is self._dispatcher:
            return self
        moved = type(self)(dispatcher, self._storage, device, self._layout or self._expected)
        if device is not self._device:
            device._require_in_use()
            send_ahead(moved)
        return moved

    def _is_scalar(self) -> bool:
        return not self._shape_now() and self._final_layout().scalar

    @without_cycle
    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        handler = METHODS.get(name)
        result = NOT_HANDLED if handler is None else handler(self, (self, *args), kwargs)
        if result is not NOT_HANDLED:
            return result
        writes = method_may_write(name, args, kwargs)
        return call_fallback(self._dispatcher, name, (self, *args), kwargs, may_write=writes)

    @without_cycle
    def _call_reader(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(access.read(self), name)(*args, **kwargs)

    def _operate(self, fn: Callable[[Any, Any], Any], other: Any, **out: Any) -> Any:
        """For the operators that differ from their ufuncs; see `ops.OPERATORS`."""
        result = NOT_HANDLED if out else small_ops.binary(fn, self, other, False)
        if result is NOT_HANDLED:
            result = try_op(self._dispatcher, ops.OPERATORS[fn], (self, other), (), out)
        if result is not NOT_HANDLED:
            return result
        return call_fallback(self._dispatcher, fn, (self, other), may_write=bool(out))
