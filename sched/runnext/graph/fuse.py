"""Grouping nodes into kernels, each of which is one loop over memory.

Nodes may share a kernel if, wherever one writes what another uses, both mean the same element in
the same iteration. Then any order of the elements is right, on any number of cores. Nodes are
placed last to first, each as late as it can go, so a value is made where it is used and stays in a
register.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from runnext.graph.ir import LibraryCall, Node, Reduce, Shift, View, views_read
from runnext.memory.layout import axis_order, extent

# A kernel's addresses, strides and scalars have to fit in the 4 KiB that CUDA has for them.
_MAX_WORDS = 400
_MAX_USES = 64  # of one buffer; more count as one that spans them, which keeps planning linear
_SHORT_SUM = 1024  # elements


class Kernel(NamedTuple):
    """One fused loop. All its loads come before its stores, and at most one node is a `Reduce`."""

    shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    loads: tuple[View, ...]  # what it reads and has not made
    stores: tuple[View, ...]  # what it makes that anything else may read
    library_call: LibraryCall | None = None  # in place of any nodes

    @property
    def reduction(self) -> Reduce | None:
        return next((node for node in self.nodes if isinstance(node, Reduce)), None)


@dataclass
class _Group:
    """A kernel that is being put together."""

    shape: tuple[int, ...]
    nodes: list[Node] = field(default_factory=list)  # the last first
    arguments: set[object] = field(default_factory=set)
    words: int = 0  # that those take
    reduces: bool = False
    library_call: LibraryCall | None = None

    def take(self, node: Node) -> bool:
        """Add the node if it fits, and say whether it did."""
        reduces = isinstance(node, Reduce)
        if self.library_call or node.output.layout.shape != self.shape:
            return False
        if self.nodes and (_is_serial(node) or _is_serial(self.nodes[0])):
            return False
        more = {key: count for key, count in _words(node).items() if key not in self.arguments}
        words = self.words + sum(more.values())
        if (reduces and self.reduces) or (self.nodes and words > _MAX_WORDS):
            return False
        self.nodes.append(node)
        self.arguments.update(more)
        self.words, self.reduces = words, self.reduces or reduces
        return True


class _Use(NamedTuple):
    low: int  # the bytes that it spans
    high: int
    local: View | None  # its view, if each turn of the loop touches only its own element


class _Uses:
    """The reads and the writes of each buffer, each with the earliest group that has it."""

    def __init__(self) -> None:
        self._listed: defaultdict[tuple[int, bool], dict[_Use, int]] = defaultdict(dict)

    def conflicts(self, buffer: int, is_write: bool, use: _Use) -> list[tuple[int, bool]]:
        """The groups of the uses that conflict with this one, and whether it could join each."""
        low, high, local = use
        return [
            (position, local is not None and local == other)
            for kind in (True, False)[: 1 + is_write]
            for (start, end, other), position in self._listed[buffer, kind].items()
            if start < high and low < end
        ]

    def add(self, buffer: int, is_write: bool, use: _Use, position: int) -> None:
        listed = self._listed[buffer, is_write]
        if use not in listed and len(listed) >= _MAX_USES:
            span = _Use(min(x.low for x in listed), max(x.high for x in listed), None)
            listed = self._listed[buffer, is_write] = {span: max(listed.values())}
        listed[use] = max(position, listed.get(use, 0))


def fuse(
    nodes: Sequence[Node | LibraryCall], kept: Collection[int], in_order: bool = False
) -> list[Kernel]:
    """`kept` are the buffers that outlive the program. If `in_order`, no node passes another."""
    groups: list[_Group] = []  # the last first
    uses = _Uses()
    for node in reversed(nodes):
        own = _uses(node)
        if isinstance(node, LibraryCall):
            position = len(groups)
            groups.append(_Group((), library_call=node))
        else:
            conflicts = [x for use in own for x in uses.conflicts(*use)]
            position = _place(node, conflicts, groups, in_order)
        for use in own:
            uses.add(*use, position)
    groups.reverse()
    loads = [x.library_call.inputs if x.library_call else _loads(x.nodes[::-1]) for x in groups]
    in_memory = {view.buffer for views in loads for view in views}.union(kept)
    in_memory.update(node.output.buffer for node in nodes if isinstance(node, Reduce))
    kernels = []
    for group, loaded in zip(groups, loads, strict=True):
        members, call = tuple(group.nodes[::-1]), group.library_call
        stores = call.outputs if call else _stores(members, in_memory)
        kernels.append(Kernel(group.shape, members, loaded, stores, call))
    return kernels


def without_dead_nodes(nodes: Sequence[Node], kept: Collection[int]) -> list[Node]:
    """Drop the nodes that no `kept` buffer depends on. Their warnings are lost with them."""
    needed, live = set(kept), []
    for node in reversed(nodes):
        if node.output.buffer in needed:
            needed.update(view.buffer for view in views_read(node))
            live.append(node)
    return live[::-1]


def _uses(node: Node | LibraryCall) -> list[tuple[int, bool, _Use]]:
    """Each with its buffer, and whether it is a write."""
    if isinstance(node, LibraryCall):
        views = [(x, False, False) for x in node.inputs] + [(x, True, False) for x in node.outputs]
    else:
        shifted = node.inputs[0] if isinstance(node, Shift) else None
        views = [(x, False, x != shifted) for x in views_read(node)]
        views.append((node.output, True, not isinstance(node, Reduce)))
    return [
        (x.buffer, is_write, _Use(*extent(x.layout), x if is_local else None))
        for x, is_write, is_local in views
    ]


def _is_serial(node: Node) -> bool:
    """Whether it is a sum whose order would keep much other work to one thread."""
    if not (isinstance(node, Reduce) and node.in_numpys_order):
        return False
    shape, _, strides, *_ = node.inputs[0].layout
    if prod(shape) <= 8 * _SHORT_SUM:
        return False
    is_of_rows = {*axis_order(strides)[len(shape) - len(node.axes) :]} == {*node.axes}
    return not is_of_rows or prod(shape[x] for x in node.axes) > _SHORT_SUM


def _place(
    node: Node, conflicts: list[tuple[int, bool]], groups: list[_Group], in_order: bool
) -> int:
    """Put a node in a group, and return that group's position.

    It tries the earliest group that has to follow the node, then the earliest of all, and then
    opens a new one.
    """
    limit = max((position for position, _ in conflicts), default=-1)
    can_share = all(is_harmless for position, is_harmless in conflicts if position == limit)
    can_reach = not in_order or limit == len(groups) - 1
    if conflicts and can_share and can_reach and groups[limit].take(node):
        return limit
    if len(groups) - 1 == limit or not groups[-1].take(node):
        groups.append(_Group(node.output.layout.shape))
        groups[-1].take(node)
    return len(groups) - 1


def _words(node: Node) -> dict[object, int]:
    """The arguments that a node needs in a CUDA kernel, each with its size in words."""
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
