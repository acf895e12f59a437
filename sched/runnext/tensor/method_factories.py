"""Makes the operators and methods of `Tensor` that follow one pattern.

Each tries the cheapest way first: a direct call to NumPy for small operands that are ready, then a
repeat of an op that the graph recorder has seen, then full dispatch, and last the fallback.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from runnext import ops
from runnext.core.lowlevel import without_cycle
from runnext.tensor import access, small_ops
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.handlers.binding import try_op
from runnext.tensor.handlers.fallback import call_fallback
from runnext.tensor.handlers.views import component
from runnext.tensor.impl import OpenGraph

if TYPE_CHECKING:
    from runnext.tensor.tensor import Tensor


def binary_operator(
    ufunc: np.ufunc, fn: Callable[[Any, Any], Any], reflected: bool = False
) -> Callable[["Tensor", Any], Any]:
    """The method for an operator such as `+`, whose function in `operator` is `fn`.

    The fallback calls `fn` and not the ufunc, so that the other operand's type may take over.
    """
    op: Any = ops.ufunc_op(ufunc, "__call__")
    has_shortcut = ufunc.nout == 1 and ufunc.signature is None

    def method(self: "Tensor", other: Any) -> Any:
        if has_shortcut and not isinstance(self._cached_in, OpenGraph):
            result = small_ops.binary(ufunc, self, other, reflected)
            if result is not NOT_HANDLED:
                return result
        operands = (other, self) if reflected else (self, other)
        if (recorder := self._dispatcher.recorder) and (
            result := recorder.repeat(op, self, operands)
        ) is not None:
            return result
        # A sequence times a NumPy integer is a longer sequence.
        if ufunc is not np.multiply or type(other) not in (list, tuple) or not self._is_scalar():
            result = try_op(self._dispatcher, op, operands)
            if result is not NOT_HANDLED:
                return result
        return call_fallback(self._dispatcher, fn, operands, may_write=False)

    return method


def operator_pair(ufunc: np.ufunc, fn: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Such as `__add__` and `__radd__`."""
    return binary_operator(ufunc, fn), binary_operator(ufunc, fn, reflected=True)


def in_place_operator(ufunc: np.ufunc) -> Callable[["Tensor", Any], Any]:
    op: Any = ops.ufunc_op(ufunc, "__call__")

    def method(self: "Tensor", other: Any) -> Any:
        if small_ops.in_place(op, self, other) is not NOT_HANDLED:
            return self
        recorder = self._dispatcher.recorder
        if recorder and recorder.repeat(op, self, (self, other, self), 1) is not None:
            return self
        # As for NumPy's scalars, Python then uses the plain operator and rebinds the name.
        return NotImplemented if self._is_scalar() else ufunc(self, other, out=(self,))

    return method


def reduction_method(name: str) -> Callable[..., Any]:
    def method(self: "Tensor", /, *args: Any, **kwargs: Any) -> Any:
        result = small_ops.reduction(name, self, args, kwargs)
        try:
            return self._call_method(name, *args, **kwargs) if result is NOT_HANDLED else result
        finally:
            del self, args, kwargs  # the traceback holds this frame

    method.__name__, method.__qualname__ = name, f"Tensor.{name}"
    method.__doc__ = f"Like `numpy.ndarray.{name}`, but it returns a tensor and does not wait."
    return method


def reading_method(convert: Callable[..., Any]) -> Callable[..., Any]:
    """A method that waits for the value, and returns what `convert` makes of it."""
    return without_cycle(lambda self, *args: convert(access.read(self), *args))


def number_method(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    """Likewise for `float` and `complex`, which a tape has to hear about."""
    return without_cycle(lambda self: convert(access.number_in(self)))


def array_attribute(name: str) -> property:
    """The property for `real`, `imag` or `flat`."""

    def get(self: "Tensor") -> Any:
        if name != "flat" and (view := component(self, name)) is not NOT_HANDLED:
            return view
        return call_fallback(self._dispatcher, getattr, (self, name), name=name)

    return property(
        get,
        lambda self, value: call_fallback(
            self._dispatcher, setattr, (self, name, value), name=name
        ),
    )


class ReadOnlyFlags:
    """A read-only wrapper of an array's flags. Setting one would not reach the tensor."""

    __slots__ = ("_flags",)

    def __init__(self, flags: Any) -> None:
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flags, name)

    def __getitem__(self, name: str) -> Any:
        return self._flags[name]

    def __repr__(self) -> str:
        return repr(self._flags)
