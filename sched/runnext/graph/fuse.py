"""Grouping nodes into kernels, each of which is one loop over memory.

Nodes may share a kernel if, wherever one writes what another uses, both mean the same element
in the same turn of the loop. Such a value passes in a register. Nodes are placed last to first,
each as late as it can go, so a value is made where it is used.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runnext.graph.ir import Node, Reduce, Shift, View, views_read

# A kernel's addresses, strides and scalars have to fit in the 4 KiB that CUDA has for them.
_MAX_WORDS = 400


class Kernel(NamedTuple):
    """All its loads come before its stores, and at most one of its nodes is a `Reduce`."""

    shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    loads: tuple[View, ...]  # what it reads and has not made
    stores: tuple[View, ...]  # what it makes that anything else may read

    @property
    def reduction(self) -> Reduce | None:
        return next((node for node in self.nodes if isinstance(node, Reduce)), None)


@dataclass
class _Group:
    shape: tuple[int, ...]
    nodes: list[Node] = field(default_factory=list)  # the last first
    words: dict[object, int] = field(default_factory=dict)  # of arguments, by what needs them
    reduces: bool = False

    def take(self, node: Node) -> bool:
        reduces = isinstance(node, Reduce)
        if node.output.layout.shape != self.shape or (reduces and self.reduces):
            return False
        words = self.words | _words(node)
        if self.nodes and sum(words.values()) > _MAX_WORDS:
            return False
        self.nodes.append(node)
        self.words, self.reduces = words, self.reduces or reduces
        return True


class _Use(NamedTuple):
    view: View
    is_write: bool
    is_local: bool  # each turn of the loop touches only its own element


def fuse(nodes: Sequence[Node], kept: Collection[int]) -> list[Kernel]:
    """`kept` are the buffers that outlive the program. Nodes that cannot reach one are dropped."""
    groups: list[_Group] = []  # the last first
    # For each buffer, the first group in which each use comes.
    uses: defaultdict[int, dict[_Use, int]] = defaultdict(dict)
    needed = set(kept)
    for node in reversed(nodes):
        if node.output.buffer not in needed:
            continue
        own = _uses(node)
        conflicts = [
            (position, use.is_local and later.is_local and use.view == later.view)
            for use in own
            for later, position in uses[use.view.buffer].items()
            if (use.is_write or later.is_write) and use.view.may_overlap(later.view)
        ]
        position = _place(node, conflicts, groups)
        for use in own:
            listed = uses[use.view.buffer]
            listed[use] = max(position, listed.get(use, 0))
            needed.add(use.view.buffer)
    ordered = [(group.shape, tuple(group.nodes[::-1])) for group in groups[::-1]]
    loads = [_loads(members) for _, members in ordered]
    in_memory = {view.buffer for views in loads for view in views}.union(kept)
    return [
        Kernel(shape, members, loaded, _stores(members, in_memory))
        for (shape, members), loaded in zip(ordered, loads, strict=True)
    ]


def _uses(node: Node) -> list[_Use]:
    shifted = node.inputs[0] if isinstance(node, Shift) else None
    reads = [_Use(view, False, view != shifted) for view in views_read(node)]
    return [_Use(node.output, True, not isinstance(node, Reduce)), *reads]


def _place(node: Node, conflicts: list[tuple[int, bool]], groups: list[_Group]) -> int:
    """In the first group that must follow it, or else in the very first, or else in a new one."""
    limit = max((position for position, _ in conflicts), default=-1)
    can_share = all(is_harmless for position, is_harmless in conflicts if position == limit)
    if conflicts and can_share and groups[limit].take(node):
        return limit
    if len(groups) - 1 == limit or not groups[-1].take(node):
        groups.append(_Group(node.output.layout.shape))
        groups[-1].take(node)
    return len(groups) - 1


def _words(node: Node) -> dict[object, int]:
    rank = len(node.output.layout.shape)
    words: dict[object, int] = {node: 3 * rank} if isinstance(node, Shift) else {}
    for x in (*node.inputs, node.output):
        if isinstance(x, View):
            words[x], words[x.layout.strides, x.dtype] = 1, rank
        else:
            words[x] = 2 if x.dtype.kind == "c" else 1
    return words


def _loads(nodes: Sequence[Node]) -> tuple[View, ...]:
    made: set[View] = set()
    loads: dict[View, None] = {}
    for node in nodes:
        loads.update((view, None) for view in views_read(node) if view not in made)
        made.add(node.output)
    return tuple(loads)


def _stores(nodes: Sequence[Node], in_memory: Collection[int]) -> tuple[View, ...]:
    return tuple({node.output: None for node in nodes if node.output.buffer in in_memory})
