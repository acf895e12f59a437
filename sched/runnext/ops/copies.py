"""Assignments, copies and casts."""

from functools import partial
from typing import Any

from runnext.ops import shapes
from runnext.ops.costs import ARITHMETIC_SECONDS, per_result
from runnext.ops.op import ELEMENTWISE, Op


def _assign(xp: Any, value: Any, out: Any) -> None:
    out[...] = value


_COPY_COST = per_result(ARITHMETIC_SECONDS)
_copying = partial(Op, cost=_COPY_COST, pattern=ELEMENTWISE)
ASSIGN = _copying("setitem", shapes.assignment, kernel=_assign, broadcasts_to_out=True)
ELEMENT = Op("getitem", shapes.unchanged, _COPY_COST, lambda xp, array: array.copy()[()])
COPY = _copying("copy", shapes.unchanged, kernel=lambda xp, array, order: array.copy(order))
ASTYPE = _copying("astype", shapes.unchanged, kernel=lambda xp, a, **params: a.astype(**params))
