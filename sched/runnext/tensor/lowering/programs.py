"""From calls to a program. Programs are cached, so a loop lowers and plans its body once.

On the CPU a value that nothing reads is still computed, because its warnings are due. A GPU gives
no warnings, so there such nodes are dropped.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from runnext.graph.builder import Builder
from runnext.graph.fuse import without_dead_nodes
from runnext.graph.ir import LibraryCall, View
from runnext.graph.program import Program
from runnext.ops.routines import Routine
from runnext.tensor.lowering.calls import Call, Number
from runnext.tensor.lowering.rules import Lowering, rule_for


@lru_cache(maxsize=256)
def program_for(
    calls: tuple[Call, ...],
    sizes: tuple[int, ...],
    inputs: tuple[int, ...],
    results: tuple[int, ...],
    on_host: bool,
) -> Program:
    """`sizes` has the bytes of each buffer. Only `inputs` and `results` outlive the program."""
    builder = lowered(calls, sizes, on_host=on_host)
    if not on_host:
        builder.nodes = without_dead_nodes(builder.nodes, (*inputs, *results))
    return builder.finish(inputs, results)


def lowered(calls: Sequence[Call], sizes: Sequence[int], *, on_host: bool = True) -> Builder:
    """The nodes of these calls, not yet fused. Raises `NoLowering` if a rule declines its call."""
    counts = [sum(type(x) is Number for x in call.inputs) for call in calls]
    builder, slot = Builder(sizes, sum(counts)), 0
    for builder.origin, (call, scalars) in enumerate(zip(calls, counts, strict=True)):
        if call.is_fused and (rule := rule_for(call.op)) is not None:
            rule(Lowering(builder, call, slot, on_host))
        else:
            builder.nodes.append(_library_call(call, builder.origin))
        slot += scalars
    return builder


def routine_for(call: Call) -> Routine | None:
    """The engine's own C function for a call that cannot be fused, if it has one."""
    views: Any = (*call.inputs, *call.outputs)
    if call.op.routine is None or call.is_write:
        return None
    if not all(type(x) is View and x.layout.nbytes and x.dtype.isnative for x in views):
        return None
    return call.op.routine([x.layout for x in views], dict(call.params))


def _library_call(call: Call, origin: int) -> LibraryCall:
    views = [x for x in call.inputs if isinstance(x, View)]
    inputs = (*views, *call.outputs) if call.is_write else tuple(views)
    return LibraryCall(inputs, call.outputs, origin, routine_for(call))
