"""Reading and writing through integer arrays and masks, and `take`.

An index is checked on a device only if the host could not see that it is good. Such an
op has a definition of its own, since it holds up the ops that follow.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.ops import moving_routines, shapes
from runnext.ops.builders import dense, host_op, on_gpus
from runnext.ops.gpu import picking
from runnext.ops.keys import MASK, Key, joined_key, selected
from runnext.ops.op import Dims, Op
from runnext.ops.shapes import Params
from runnext.ops.spec import Shape

_SECONDS_EACH = 4e-9


def _scatter_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    target, value, *arrays = inputs
    picked = selected(target, params["key"], arrays)
    if params["key"] == (MASK,) and len(picked or ()) == 1 < len(value or ()):
        raise TypeError("a value assigned through a mask must have 0 or 1 dimensions")
    shapes.check_assignable(value, picked)
    return target


def _harmless(key: Key, arrays: Sequence[Any], counts: Dims = ()) -> Key:
    """An index of the same form that is in bounds for a dummy."""
    parts, remaining = [], iter(counts)
    for part in joined_key(key, arrays):
        if type(part) in (int, slice):
            part = 0 if type(part) is int else slice(None)
        elif getattr(part, "dtype", None) == np.bool_:
            part = np.arange(part.size).reshape(part.shape) < min(next(remaining, 1), 2)
        parts.append(part)
    return tuple(parts)


def _write(xp: Any, target: Any, value: Any, *arrays: Any, key: Key, out: Any, **_: Any) -> None:
    out[joined_key(key, arrays)] = value


def _meta_write(xp: Any, target: Any, value: Any, *arrays: Any, key: Key, **given: Any) -> None:
    given["out"][_harmless(key, arrays)] = np.zeros((), value.dtype)


def _checking(op: Op, kernel: Any) -> Op:
    return on_gpus(op, partial(kernel, checks=True), checks_values=True)


def _reading_cost(inputs: Sequence[Dims], result: Dims) -> float:
    return _SECONDS_EACH * max(map(prod, (*inputs[1:], result)))


def _writing_cost(inputs: Sequence[Dims], result: Dims) -> float:
    """As if each position stood for a whole row, short of writing all that there is."""
    given = max(map(prod, inputs[1:]))
    return _SECONDS_EACH * max(given, min(given * prod(result[1:]), prod(result)))


def _gather_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    return selected(inputs[0], params["key"], inputs[1:], params.get("counts", ()))


# A device is told what it will produce, so there a mask needs its count.
GATHER_ON_HOST = Op(
    "getitem",
    _gather_shape,
    _reading_cost,
    lambda xp, array, *arrays, key, **_: dense(array[joined_key(key, arrays)]),
    on_devices=False,
    meta_kernel=lambda xp, array, *arrays, key, counts=(): array[_harmless(key, arrays, counts)],
    routine=moving_routines.gather,
)
GATHER = on_gpus(GATHER_ON_HOST, picking.gather)
CHECKED_GATHER = _checking(GATHER_ON_HOST, picking.gather)

_WRITE = Op(
    "setitem",
    _scatter_shape,
    _writing_cost,
    _write,
    meta_kernel=_meta_write,
    fits_by_value=True,
    minds_overlap=True,
)
SCATTER = on_gpus(_WRITE, picking.scatter)
CHECKED_SCATTER = _checking(_WRITE, picking.scatter)


def _take_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    shape, picks = inputs
    if params.get("axis") is None:
        return picks
    if shape is None or picks is None:
        return None
    axis = normalize_axis_index(params["axis"], len(shape) or 1)
    return (*shape[:axis], *picks, *shape[axis + 1 :])


_TAKE_ON_HOST = host_op(
    np.take,
    _take_shape,
    _reading_cost,
    "axis mode",
    meta_kernel=lambda xp, array, picks, **params: np.take(array, np.zeros_like(picks), **params),
    routine=moving_routines.take,
)
TAKE = on_gpus(_TAKE_ON_HOST, picking.take)
CHECKED_TAKE = _checking(_TAKE_ON_HOST, picking.take)
