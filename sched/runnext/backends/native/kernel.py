"""A compiled kernel, and one run of it."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from runnext.backends.native.emitter import emit
from runnext.backends.native.extension import kernels
from runnext.backends.native.frame import Frame
from runnext.backends.native.hot import Promotion
from runnext.graph.fuse import Kernel


class Bound:
    """One run. Its `stages` go in order, and each is a capsule with its number of tiles."""

    __slots__ = ("_origins", "_run", "stages")

    def __init__(
        self, stages: Sequence[tuple[object, int]], run: "kernels.Run", origins: Sequence[int]
    ) -> None:
        self.stages = stages
        self._run = run
        self._origins = origins

    def errors(self) -> list[tuple[int, int]]:
        """After the run: the origin of each node that raised flags, and NumPy's bits for them."""
        flags = kernels.flags_of(self._run)
        return [x for x in zip(self._origins, flags, strict=True) if x[1]] if any(flags) else []


class NativeKernel:
    """Any number of threads and runs may share it."""

    def __init__(self, kernel: Kernel, blocks: Mapping[int, int]) -> None:
        first = Frame(kernel)
        self._origins = [node.origin for node in kernel.nodes]
        self._identity = first.identity()
        self._scalars = [(x.dtype.type, x.slot) for x in first.scalars]
        self._stages: list[tuple[kernels.Stage, int]] = []
        self._partial_bytes = 0
        self.nanoseconds = 0.0  # a rough guess at one run, on one thread
        frame: Frame | None = first
        while frame:
            code, cost = emit(frame, [*enumerate(frame.kernel.nodes)])
            grid, tiles = frame.encode(blocks, cost)
            self._stages.append((kernels.make_stage(grid, kernels.make_code(code, None)), tiles))
            self.nanoseconds += cost * prod(frame.kernel.shape)
            if frame.reduction and frame.reduction.partials:
                self._partial_bytes += frame.reduction.partials.layout.nbytes
            frame = frame.next_stage()
        self.promotion = Promotion(first, self._stages[0][0], self.nanoseconds)

    def bind(self, addresses: Sequence[int], scalars: Sequence[Any]) -> Bound:
        """`addresses` are those of the blocks, which the caller keeps alive."""
        values = (self._identity, *[convert(scalars[slot]) for convert, slot in self._scalars])
        run = kernels.make_run(len(self._origins), values, self._partial_bytes)
        stages = [(kernels.make_tiles(x, run, addresses), tiles) for x, tiles in self._stages]
        self.promotion.count_run()
        return Bound(stages, run, self._origins)


def compile_kernel(kernel: Kernel, blocks: Mapping[int, int]) -> NativeKernel:
    """`has_loop` must be true of all its nodes."""
    return NativeKernel(kernel, blocks)
