"""The call that computes one tile of an op into `out`, with as little Python in it as can be."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from runnext.tensor import ops
from runnext.tensor.fusion.entries import Entry, Part

Kernel = Callable[..., object]

_COMPARISONS = {"equal": np.equal, "not_equal": np.not_equal}


def elementwise(entry: Entry) -> tuple[Kernel, Sequence[Any]]:
    """The kernel, and those of the entry's inputs that it takes."""
    op, inputs = entry.op, entry.inputs
    if op.ufunc is not None:
        return (partial(op.ufunc, **entry.params) if entry.params else op.ufunc), inputs
    if op in (ops.ASSIGN, ops.COPY, ops.ASTYPE):
        return assign, inputs
    if op in ops.OPERATORS.values():
        if op.name in _COMPARISONS:
            return _COMPARISONS[op.name], inputs
        base, exponent = inputs
        if type(base) is Part and type(exponent) in (int, float):
            ufunc = power_shortcut(base.layout.dtype, exponent)
            if ufunc is not None and base.layout.dtype == entry.output.layout.dtype:
                return ufunc, inputs[: ufunc.nin]
        if entry.is_write:  # its kernel raises `out` itself to the power
            return partial(_into, op.kernel, entry.params), inputs
    return whole(entry), inputs


def whole(entry: Entry) -> Kernel:
    """The row's own kernel."""
    return partial(_into if entry.is_write else _then_assign, entry.op.kernel, entry.params)


def reduction(entry: Entry) -> Kernel:
    """For a reduction that is no ufunc's."""
    params = {name: value for name, value in entry.params.items() if name != "axis"}
    return partial(_reduce_then_assign, entry.op.kernel, params | {"keepdims": True})


def assign(value: Any, out: Any) -> None:
    out[...] = value


def _into(kernel: Kernel, params: Any, *inputs: Any, out: Any) -> None:
    kernel(np, *inputs, **params, out=out)


def _then_assign(kernel: Kernel, params: Any, *inputs: Any, out: Any) -> None:
    out[...] = kernel(np, *inputs, **params)


def _reduce_then_assign(kernel: Kernel, params: Any, x: Any, axis: Any, out: Any) -> None:
    out[...] = kernel(np, x, axis=axis[0] if len(axis) == 1 else axis, **params)


class _Spy(np.ndarray[Any, np.dtype[Any]]):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return ufunc if inputs[0] is self else None


@lru_cache(maxsize=256, typed=True)
def power_shortcut(base: np.dtype[Any], exponent: float) -> np.ufunc | None:
    """The ufunc that this NumPy calls for `array ** exponent`, such as `square` or `sqrt`."""
    ufunc: Any = np.ones(2, base).view(_Spy) ** exponent
    return ufunc if isinstance(ufunc, np.ufunc) else None
