"""Large calls outside any region: sums, and the functions that the workers split by axis.

A large sum goes to the engine whether or not it is in a region, and a small one never does. Its
rounding must not depend on whether a region was tried.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from runnext import ops
from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Storage
from runnext.ops.splitting import is_large
from runnext.regions import vocabulary
from runnext.regions.options import ParallelOptions
from runnext.regions.recording import LARGE_SUM
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.handlers.binding import try_op
from runnext.tensor.handlers.table import FUNCTIONS, METHODS
from runnext.tensor.host.single_op import run_on_host
from runnext.tensor.issue_info import cannot_raise
from runnext.tensor.lowering.rules import SUMS
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST

_FEWEST_TO_SPLIT = 1 << 15
_FUNCTIONS = vocabulary.AXIS_FUNCTIONS | {getattr(np, name) for name in vocabulary.SUMS}


class StandaloneCall:
    """One such call in the function.

    Its large operand is wrapped, so that NumPy's dispatch protocols pass the call to us. No other
    code sees the wrapper.
    """

    def __init__(self, name: str, line: int, is_sum: bool, options: ParallelOptions) -> None:
        self.name, self.line = name, line
        self.has_run = False
        self._options = options
        self._fewest = LARGE_SUM if is_sum else max(_FEWEST_TO_SPLIT, options.min_size)

    def receiver(self, value: Any) -> Any:
        """What to use for `value` in `value.method(...)`."""
        if type(value) is np.ndarray:
            return _Operand(self, value) if value.size >= self._fewest else value
        return _Module(self) if value is np else value

    def operand(self, callee: Any, value: Any) -> Any:
        """What to use for `value` in `callee(value, ...)`."""
        is_large = type(value) is np.ndarray and value.size >= self._fewest
        if is_large and (vocabulary.is_among(callee, _FUNCTIONS) or _is_add_reduce(callee)):
            return _Operand(self, value)
        return value

    def call(self, fn: Any, handler: Any, array: Array, /, *args: Any, **keywords: Any) -> Any:
        """What the engine cannot take goes to NumPy's own `fn`, which also raises any error."""
        bound = _bound_op(handler, array, args, keywords)
        if bound is not None and not bound.outs and array.flags.aligned:
            is_split = bound.op.has_pieces and is_large(bound.op, array) and cannot_raise()
            if is_split or bound.op.name in SUMS:
                values = [array, *bound.inputs[1:]]
                self.has_run = True
                return run_on_host(self._options.executor._scheduler, bound, values)[0]
        return fn(array, *args, **keywords)


class _Operand:
    def __init__(self, standalone: StandaloneCall, array: Array) -> None:
        self._standalone, self._array = standalone, array

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not hasattr(np.ndarray, name) or name.startswith("_"):
            return getattr(self._array, name)  # type: ignore[no-any-return]
        return partial(self._standalone.call, getattr(np.ndarray, name), METHODS[name], self._array)

    def __array_function__(self, fn: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self._standalone.call(fn, FUNCTIONS[fn], self._array, *args[1:], **keywords)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        op: Any = ops.ufunc_op(ufunc, method)

        def handler(tensor: Any, args: Any, keywords: Any) -> Any:
            return try_op(tensor._dispatcher, op, args, (), keywords)

        return self._standalone.call(ufunc.reduce, handler, self._array, **keywords)


class _Module:
    """Stands for NumPy under a local name, where `xp.sum(a)` looks like a call of a method."""

    def __init__(self, standalone: StandaloneCall) -> None:
        self._standalone = standalone

    def __getattr__(self, name: str) -> Callable[..., Any]:
        fn, operand = getattr(np, name), self._standalone.operand
        return lambda *args, **keywords: fn(
            *map(partial(operand, fn), args[:1]), *args[1:], **keywords
        )


class _Catcher(Exception):
    """It stands in for a dispatcher, and is raised with the first op."""

    recorder = None
    has_small_op_path = False

    def dispatch(self, bound: BoundOp) -> None:
        raise _Catcher(bound)


def _bound_op(handler: Any, array: Array, args: Any, keywords: Any) -> BoundOp | None:
    given = [
        y for x in (*args, *keywords.values()) for y in (x if type(x) in (tuple, list) else [x])
    ]
    if not all(vocabulary.is_argument(x) and type(x) is not np.ndarray for x in given):
        return None
    layout = Layout(array.shape, array.dtype, array.strides)
    tensor = Tensor(_Catcher(), Storage(HOST, None, layout), HOST, layout)  # type: ignore[arg-type]
    try:
        handler(tensor, (tensor, *args), keywords)
    except _Catcher as caught:
        bound: BoundOp = caught.args[0]
        return bound if bound.inputs[0] is tensor else None
    except Exception:
        pass
    return None


def _is_add_reduce(callee: Any) -> bool:
    return type(callee) is type(np.add.reduce) and callee == np.add.reduce
