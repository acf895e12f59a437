"""An array in simulated device memory, which NumPy's functions work on and the host cannot read.

As in CuPy, most kernels are queued on the current stream and return at once, and a call
that needs a value waits for that stream, and for no other.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from runnext_devices.host_arrays import Array
from runnext_devices.simulated import quirks
from runnext_devices.simulated.timeline import MemoryUse

if TYPE_CHECKING:
    from runnext_devices.simulated.driver import SimulatedDriver

# The form of their results follows from the form of their operands.
_QUEUED = frozenset(
    """sum prod mean min max any all argmin argmax var std concatenate stack dot copy astype
    fill reshape ravel flatten zeros_like ones_like full_like cumsum clip where hstack vstack take
    cumprod sort argsort searchsorted take_along_axis copyto fftn ifftn rfft irfft
    """.split()  # noqa: SIM905
)
_VIEWS = frozenset(
    """reshape ravel transpose swapaxes squeeze T mT view real imag diagonal broadcast_to
    """.split()  # noqa: SIM905
)
# They write to their first argument.
_IN_PLACE = (np.copyto, np.ndarray.sort, np.ndarray.fill)
_FORM = frozenset({"shape", "dtype", "strides", "ndim", "size", "nbytes", "itemsize", "flags"})
_OF_FORM = frozenset({np.may_share_memory, np.shape, np.ndim, np.size, np.result_type})
_BASIC = (int, np.integer, slice, type(None), type(...))


class SimulatedArray(NDArrayOperatorsMixin):
    __slots__ = ("__weakref__", "_data", "_driver", "_owner")

    def __init__(self, driver: "SimulatedDriver", data: Array, owner: object) -> None:
        self._driver = driver
        self._data = data
        self._owner = owner  # keeps the block from being reused

    def get(self) -> Array:
        """A copy on the host, once the current stream has caught up."""
        self._driver.current_stream().record().synchronize()
        return self._data.copy()

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        raise TypeError("the host cannot read a simulated device's memory; use .get()")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        call = _Call(self._driver, getattr(ufunc, method), inputs, kwargs)
        # CuPy's results are in C order, whatever that of the operands.
        return call.queue("C") if method in ("__call__", "reduce") else call.wait_and_run()

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        call = _Call(self._driver, quirks.FUNCTIONS.get(func, func), args, kwargs)
        return call.run() if func in _OF_FORM else call.as_named(func.__name__)

    def __getattr__(self, name: str) -> Any:
        if name in _FORM:
            return getattr(self._data, name)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'SimulatedArray' object has no attribute {name!r}")
        member = getattr(np.ndarray, name)
        if not callable(member):
            return _Call(self._driver, operator.attrgetter(name), (self,), {}).as_named(name)
        return lambda *args, **kwargs: _Call(self._driver, member, (self, *args), kwargs).as_named(
            name
        )

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if not all(isinstance(part, _BASIC) for part in parts):
            if _are_positions(parts):
                return _Call(self._driver, quirks.getitem, (self, parts), {}).queue("C")
            return _Call(self._driver, operator.getitem, (self, key), {}).wait_and_run()
        view = self._data[parts if any(part is ... for part in parts) else (*parts, ...)]
        return SimulatedArray(self._driver, view, self._owner)

    def __setitem__(self, key: Any, value: Any) -> None:
        parts = key if type(key) is tuple else (key,)
        if _are_positions(parts):
            _Call(self._driver, quirks.setitem, (self, parts, value), {}).queue("K", self._data)
            return
        call = _Call(self._driver, operator.setitem, (self, key, value), {})
        basic = all(isinstance(part, _BASIC) for part in parts)
        call.queue("K", self[key]._data) if basic else call.wait_and_run()

    def __len__(self) -> int:
        return len(self._data)

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __repr__(self) -> str:
        return f"<SimulatedArray {self.shape} {self.dtype} on {self._driver.name}>"

    def _bytes(self) -> Array:
        """All of a dense array's memory."""
        return self._data.ravel("K").view(np.uint8)


class _Call:
    """One call of a NumPy function on simulated arrays."""

    def __init__(self, driver: "SimulatedDriver", fn: Any, args: Any, kwargs: Any) -> None:
        self._driver = driver
        self._operands: dict[int, SimulatedArray] = {}  # by the id of their data
        self._fn = fn
        self._arguments = _map_arrays(self._unwrap, (args, kwargs))

    def as_named(self, name: str) -> Any:
        if name in _VIEWS and (view := self._as_view(self.run())) is not None:
            return view
        if self._fn in _IN_PLACE:
            return self.queue("K", self._arguments[0][0])
        return self.queue("K") if name in _QUEUED else self.wait_and_run()

    def run(self) -> Any:
        return _invoke(self._fn, self._arguments)

    def queue(self, order: str, assigned: Array | None = None) -> Any:
        """Learn the form of the results from zeros, and fill them in later."""
        zeros = {key: np.zeros_like(x._data) for key, x in self._operands.items()}
        outs = {id(zeros[key]): x for key, x in self._operands.items()}
        with np.errstate(all="ignore"):
            forms = _invoke(self._fn, _map_arrays(lambda x: zeros.get(id(x), x), self._arguments))
        targets: list[Array | None] = []
        name = self._fn.__name__
        if isinstance(ufunc := getattr(self._fn, "__self__", None), np.ufunc):
            name = ufunc.__name__
        read = [] if name.endswith("_like") else [x._data for x in self._operands.values()]
        read, written = (read, []) if assigned is None else (read[1:], [assigned])

        def place(form: Any) -> SimulatedArray:
            is_new = id(form) not in outs
            result = self._driver.like(np.asarray(form), order) if is_new else outs[id(form)]
            targets.append(result._data if is_new else None)
            written.append(result._data)
            return result

        results = _map_arrays(place, forms)
        kernel = partial(_fill, self._fn, self._arguments, targets)
        self._driver.current_stream().run(kernel, touch=MemoryUse(repr(name), read, written))
        return results

    def wait_and_run(self) -> Any:
        stream = self._driver.current_stream()
        stream.record().synchronize()

        def place(value: Any) -> SimulatedArray:
            if (result := self._as_view(value)) is None:
                result = self._driver.like(np.asarray(value), "K")
                touch = MemoryUse("a kernel", writes=[result._data])
                stream.run(partial(np.copyto, result._data, value), touch=touch)
            return result

        return _map_arrays(place, self.run())

    def _as_view(self, value: Any) -> SimulatedArray | None:
        for operand in self._operands.values():
            if value is operand._data:
                return operand
            if np.may_share_memory(value, operand._data):
                return SimulatedArray(self._driver, value, operand._owner)
        return None

    def _unwrap(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value
        if not isinstance(value, SimulatedArray) or value._driver is not self._driver:
            raise TypeError(f"a kernel on {self._driver.name} cannot read memory elsewhere")
        self._operands[id(value._data)] = value
        return value._data


def _are_positions(parts: tuple[Any, ...]) -> bool:
    """Integer arrays for the first axes, and nothing else."""
    return {isinstance(x, SimulatedArray) and x.dtype.kind in "iu" for x in parts} == {True}


def _invoke(fn: Any, arguments: Any) -> Any:
    return fn(*arguments[0], **arguments[1])


def _fill(fn: Any, arguments: Any, targets: list[Array | None]) -> None:
    remaining: Iterator[Array | None] = iter(targets)

    def store(value: Any) -> None:
        if (target := next(remaining)) is not None:
            target[...] = value

    _map_arrays(store, _invoke(fn, arguments))


def _map_arrays(fn: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, SimulatedArray | np.ndarray | np.generic):
        return fn(item)
    if isinstance(item, dict):
        return {key: _map_arrays(fn, value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))([_map_arrays(fn, value) for value in item])
    return item
