"""A kernel, compiled to stages."""

from collections.abc import Mapping
from math import prod
from typing import Any

from runnext.backends.native.emitter import emit
from runnext.backends.native.extension import kernels
from runnext.backends.native.grid import shared_block
from runnext.backends.native.hot import Promotion
from runnext.backends.native.stage_plan import StagePlan
from runnext.graph.fuse import Kernel


class NativeKernel:
    """`has_loop` must be true of all its nodes. Any number of threads and runs may share it."""

    def __init__(self, kernel: Kernel, blocks: Mapping[int, int]) -> None:
        first, emitted = _first_stage(kernel)
        self.origins = [node.origin for node in kernel.nodes]
        self.identity = first.identity()
        self.scalars = first.scalars
        self.stages: list[tuple[kernels.Stage, int]] = []  # in order, with their numbers of tiles
        self.partial_bytes = 0
        self.nanoseconds = 0.0  # a rough guess at one run, on one thread
        plan: StagePlan | None = first
        while plan:
            code, cost = emitted if plan is first else _emit(plan)
            grid, tiles = plan.encode(blocks, cost)
            self.stages.append((kernels.make_stage(grid, kernels.make_code(code, None)), tiles))
            self.nanoseconds += cost * prod(plan.kernel.shape)
            if plan.reduction and plan.reduction.partials:
                self.partial_bytes += plan.reduction.partials.layout.nbytes
            plan = plan.next_stage()
        self.promotion = Promotion(first, self.stages[0][0], self.nanoseconds)


def _first_stage(kernel: Kernel) -> tuple[StagePlan, tuple[Any, float]]:
    """Only its code tells how long it takes, and so whether its blocks should be smaller."""
    emitted, elements = _emit(plan := StagePlan(kernel)), prod(kernel.shape)
    most = shared_block(elements, emitted[1] * elements, len(kernel.nodes))
    if plan.reduction is None and most < plan.block:
        emitted = _emit(plan := StagePlan(kernel, most=most))
    return plan, emitted


def _emit(plan: StagePlan) -> tuple[Any, float]:
    return emit(plan, [*enumerate(plan.kernel.nodes)])
