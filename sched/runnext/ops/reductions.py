"""The reductions that can be fused."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from runnext.ops import shapes
from runnext.ops.builders import function_op
from runnext.ops.costs import REDUCTION_SECONDS, per_input
from runnext.ops.op import REDUCTION, Op


def _named(name: str) -> Callable[..., Any]:
    return lambda xp, *arrays, **params: getattr(xp, name)(*arrays, **params)


def _reduction_op(name: str, positional: str, keyword_only: str = "", passes: int = 1) -> Op:
    cost = per_input(passes * REDUCTION_SECONDS)
    op = function_op(name, shapes.reduction, cost, _named(name), positional, keyword_only)
    return replace(op, pattern=REDUCTION)


REDUCTIONS = {
    op.name: op
    for op in (
        *(_reduction_op(name, "axis dtype out keepdims") for name in ("sum", "prod", "mean")),
        *(_reduction_op(name, "axis out keepdims") for name in ("min", "max", "any", "all")),
        *(_reduction_op(name, "axis out", "keepdims", 2) for name in ("argmin", "argmax")),
        *(_reduction_op(name, "axis dtype out ddof keepdims", "", 4) for name in ("var", "std")),
    )
}
