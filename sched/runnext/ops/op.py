"""`Op`: the definition of something that can be scheduled without waiting for its inputs.

A definition gives a shape rule, a cost and a kernel. The results' dtypes and memory order come from
running the kernel on dummy operands (see `dummies`), so those are NumPy's by construction. Whether
an op runs inline goes by this cost and never by a measured one, so no result depends on timing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from runnext.ops.routines import RoutineRule
from runnext.ops.shapes import Params
from runnext.ops.spec import Shape

Dims: TypeAlias = tuple[int, ...]
ShapeRule: TypeAlias = Callable[[Sequence[Shape], Params], Shape]
CostRule: TypeAlias = Callable[[Sequence[Dims], Dims], float]

ELEMENTWISE = "elementwise"
REDUCTION = "reduction"


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    name: str
    shape: ShapeRule
    cost: CostRule  # seconds, from input and result shapes
    # `kernel(array_namespace, *arrays, **params)` returns fresh arrays, or fills `out=`.
    kernel: Callable[..., Any]
    keywords: frozenset[str] = frozenset()  # any other sends the call to the fallback
    positional: tuple[str, ...] = ()  # the parameters after the operands
    outputs: int = 1
    broadcasts_to_out: bool = False  # as with a ufunc, `out` may be larger than the operands
    types_by_value: bool = False  # the value of a scalar operand can decide the result's dtype
    profile: str = "arithmetic"  # the measured rate that scales its cost; see `calibration`
    in_numpy: bool = True  # False for another library's ufunc, whatever its name
    # "elementwise": the kernel gives the same values on any part of its broadcast operands.
    # "reduction": it takes one operand, `axis` and `keepdims`. Both kinds can be fused.
    pattern: str = ""
    ufunc: np.ufunc | None = None  # the one that the kernel calls, or reduces with
    computed_as: str = ""  # the function that it comes down to, if that is not its name
    on_devices: bool = True  # if False, it runs on the CPU wherever its operands are
    # On a device it may raise for its operands' values, so later ops wait until it has ended.
    checks_values: bool = False
    # Runs on the dummies instead of `kernel`, if that would fail on their values or sizes.
    meta_kernel: Callable[..., Any] | None = None
    # For outputs that differ in shape. `shape` then gives the first.
    all_shapes: Callable[[Sequence[Shape], Params], Sequence[Shape]] | None = None
    orders_by_size: bool = False  # the result's memory order depends on sizes, which dummies lack
    fits_by_value: bool = False  # a write whose success depends on values, not just on shapes
    minds_overlap: bool = False  # it is right even if an input overlaps `out`, also on a device
    # The kernel takes `run_pieces`, and gives it independent pieces; see `pieces`.
    has_pieces: bool = False
    routine: RoutineRule | None = None  # what a graph on the host runs in place of the kernel


def run_kernel(op: Op, xp: Any, inputs: Sequence[Any], params: Params, outs: Sequence[Any]) -> Any:
    """Returns a sequence of the op's new values, which is empty if it wrote to `outs`."""
    if outs:
        op.kernel(xp, *inputs, **params, out=outs[0] if len(outs) == 1 else tuple(outs))
        return ()
    result = op.kernel(xp, *inputs, **params)
    return (result,) if op.outputs == 1 else result
