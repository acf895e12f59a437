"""Programs from calls, remembered so that a loop plans once."""

from collections.abc import Sequence
from functools import lru_cache

from runnext.graph.builder import Builder
from runnext.graph.fuse import without_dead_nodes
from runnext.graph.ir import LibraryCall, View
from runnext.graph.program import Program
from runnext.tensor.graphs.calls import Call, Number
from runnext.tensor.graphs.lowering import Lowering, rule_for


@lru_cache(maxsize=256)
def program_for(
    calls: tuple[Call, ...],
    sizes: tuple[int, ...],
    inputs: tuple[int, ...],
    results: tuple[int, ...],
    gives_warnings: bool,
) -> Program:
    """`sizes` has the bytes of each buffer. Only `inputs` and `results` outlive the program."""
    builder = lowered(calls, sizes)
    if not gives_warnings:
        builder.nodes = without_dead_nodes(builder.nodes, (*inputs, *results))
    return builder.finish(inputs, results)


def lowered(calls: Sequence[Call], sizes: Sequence[int]) -> Builder:
    counts = [sum(type(x) is Number for x in call.inputs) for call in calls]
    builder, slot = Builder(sizes, sum(counts)), 0
    for builder.origin, (call, scalars) in enumerate(zip(calls, counts, strict=True)):
        if call.is_fused and (rule := rule_for(call.op)) is not None:
            rule(Lowering(builder, call, slot))
        else:
            views = tuple(x for x in call.inputs if isinstance(x, View))
            builder.nodes.append(LibraryCall(views, call.outputs, builder.origin))
        slot += scalars
    return builder
