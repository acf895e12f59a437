"""A kernel, compiled to stages."""

from collections.abc import Mapping
from math import prod
from typing import Any

from runnext.backends.native.emitter import emit
from runnext.backends.native.extension import kernels
from runnext.backends.native.frame import Frame
from runnext.backends.native.grid import shared_block
from runnext.backends.native.hot import Promotion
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
        frame: Frame | None = first
        while frame:
            code, cost = emitted if frame is first else _emit(frame)
            grid, tiles = frame.encode(blocks, cost)
            self.stages.append((kernels.make_stage(grid, kernels.make_code(code, None)), tiles))
            self.nanoseconds += cost * prod(frame.kernel.shape)
            if frame.reduction and frame.reduction.partials:
                self.partial_bytes += frame.reduction.partials.layout.nbytes
            frame = frame.next_stage()
        self.promotion = Promotion(first, self.stages[0][0], self.nanoseconds)


def _first_stage(kernel: Kernel) -> tuple[Frame, tuple[Any, float]]:
    """Only its code tells how long it takes, and so whether its blocks should be smaller."""
    emitted, elements = _emit(frame := Frame(kernel)), prod(kernel.shape)
    most = shared_block(elements, emitted[1] * elements, len(kernel.nodes))
    if frame.reduction is None and most < frame.block:
        emitted = _emit(frame := Frame(kernel, most=most))
    return frame, emitted


def _emit(frame: Frame) -> tuple[Any, float]:
    return emit(frame, [*enumerate(frame.kernel.nodes)])
