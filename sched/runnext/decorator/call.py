"""One call with tensors in place of its array arguments, from start to finish."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from runnext.decorator.dispatcher import WRAPPED_KINDS, CallDispatcher
from runnext.decorator.face import CallTensor
from runnext.decorator.reach import Reach
from runnext.decorator.unwrapping import Unwrapper, unwrap_leftovers
from runnext.memory.layout import Array
from runnext_devices.device import Device

_ADVICE = (
    "Inside runnext.parallel an array is a CallTensor. "
    "Give np.asarray(x) to compiled code that takes nothing but a real array."
)


def is_wrapped(value: Any) -> bool:
    """A subclass has a meaning of its own, and keeps it."""
    return type(value) in (np.ndarray, np.memmap) and value.dtype.kind in WRAPPED_KINDS


def obstacle_to(arrays: list[Array], reach: Reach) -> str | None:
    """Why tensors could not stand in for these arrays."""
    if reach.obstacle is not None:
        return f"its code uses `{reach.obstacle}`, which needs real arrays"
    for other in reach.arrays:
        if any(np.may_share_memory(np.asarray(other), array) for array in arrays):
            return "it can reach an argument's memory by another name"
    return None


def call_on_tensors(
    dispatcher: CallDispatcher,
    device: Device,
    reach: Reach,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    try:
        try:
            result = _call(dispatcher, device, fn, args, kwargs)
        except BaseException as error:
            _advise(error)
            with suppress(Exception):  # a failure in there has had its say, or caused this one
                dispatcher.finish()
                unwrap_leftovers(dispatcher, reach)
            raise
        dispatcher.finish()
    finally:
        dispatcher.close()
    if dispatcher.alive:
        result = Unwrapper(dispatcher).plain(result)
        unwrap_leftovers(dispatcher, reach)
    return result


def _advise(error: BaseException) -> None:
    if any(type(x) is str and CallTensor.__name__ in x for x in error.args):
        error.add_note(_ADVICE)


def _call(
    dispatcher: CallDispatcher,
    device: Device,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    arrays = {id(x): x for x in (*args, *kwargs.values()) if is_wrapped(x)}
    tensors = dict(zip(arrays, dispatcher.take_arguments(arrays.values(), device), strict=True))
    return fn(
        *[tensors.get(id(x), x) for x in args],
        **{name: tensors.get(id(x), x) for name, x in kwargs.items()},
    )
