"""A program: fused kernels, and the block of memory in which each buffer lies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runnext.graph.fuse import Kernel, fuse
from runnext.graph.ir import LibraryCall, Node
from runnext.graph.memory_plan import assign_blocks, update_in_place


@dataclass(frozen=True, eq=False)
class Program:
    """It holds no data, and its scalars are bound when it runs.

    It runs on a list of blocks of memory: those of the buffers that it is given, then its scratch.
    """

    kernels: tuple[Kernel, ...]
    blocks: Mapping[int, int]  # by buffer; one that lives only in registers has none
    given: int  # how many blocks it is given
    scratch: tuple[int, ...]  # the bytes of each such block
    constants: tuple[Any, ...]  # the scalars that follow those that it is given


def make_program(
    nodes: Sequence[Node | LibraryCall],
    inputs: Sequence[int],
    results: Sequence[int],
    sizes: Sequence[int],
    constants: Sequence[Any],
    keeps_branches: bool = False,
) -> Program:
    """Fuse the nodes and plan their memory.

    All buffers but `inputs` and `results` are temporaries.
    """
    given = (*inputs, *results)

    def plan(in_order: bool) -> Program:
        kernels = update_in_place(fuse(nodes, given, in_order), {*inputs}, {*given}, sizes)
        blocks, scratch = assign_blocks(kernels, {*inputs}, given, sizes, keeps_branches)
        return Program(tuple(kernels), blocks, len(given), tuple(scratch), tuple(constants))

    # A node that is put off keeps its inputs alive: a running total would keep every term.
    late = plan(in_order=False)
    total, largest = sum(late.scratch), max(late.scratch, default=0)
    if total <= 2 * largest:
        return late
    ordered = plan(in_order=True)
    return ordered if sum(ordered.scratch) <= total - largest else late
