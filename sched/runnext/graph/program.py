"""A program: fused kernels, and the block of memory in which each buffer lies."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runnext.graph.fuse import Kernel, fuse
from runnext.graph.ir import Node


@dataclass(frozen=True, eq=False)
class Program:
    """It runs on a list of blocks: those of the buffers that it was given, and then its scratch."""

    kernels: tuple[Kernel, ...]
    blocks: Mapping[int, int]  # by buffer; one that lives only in registers has none
    scratch: tuple[int, ...]  # the bytes of each such block
    constants: tuple[Any, ...]  # the scalars that follow those that it is given


def make_program(
    nodes: Sequence[Node], given: Sequence[int], sizes: Sequence[int], constants: Sequence[Any]
) -> Program:
    """Buffers that are not `given` are temporaries of `sizes` bytes, which take turns in blocks."""
    kernels = fuse(nodes, given)
    used = [{view.buffer: None for view in (*x.loads, *x.stores)} for x in kernels]
    last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    blocks = {buffer: index for index, buffer in enumerate(given)}
    scratch: list[int] = []
    spare: defaultdict[int, list[int]] = defaultdict(list)  # by size
    for index, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in blocks:
                if not (free := spare[sizes[buffer]]):
                    free.append(len(given) + len(scratch))
                    scratch.append(sizes[buffer])
                blocks[buffer] = free.pop()
        for buffer in buffers:
            if last_use[buffer] == index and blocks[buffer] >= len(given):
                spare[sizes[buffer]].append(blocks[buffer])
    return Program(tuple(kernels), blocks, tuple(scratch), tuple(constants))
