"""Which block of memory each buffer lies in. Buffers whose lives do not overlap share one.

A block serves buffers of half to twice its size. With equal sizes alone, a loop whose arrays shrink
at every step would take a new block each time.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runnext.graph.fuse import Kernel
from runnext.graph.ir import Node, Reduce, Shift, View

_RECENT = 16  # spare blocks of each size that are looked at, which keeps planning linear
# Branches keep blocks of their own up to this size and number. Larger kernels fill the cores alone.
_BRANCH_BYTES, _BRANCHES = 1 << 20, 8
_HORIZON = 1024  # kernels; those further apart count as ordered anyway


def update_in_place(
    kernels: Sequence[Kernel], inputs: Collection[int], given: Collection[int], sizes: Sequence[int]
) -> list[Kernel]:
    """Let a kernel overwrite a temporary that it reads for the last time with a like result."""
    first, last = _lives(kernels)
    renamed: dict[int, int] = {}
    for index in reversed(range(len(kernels))):
        kernel = kernels[index]
        dying = [x for x in kernel.loads if last[x.buffer] == index and x.buffer not in given]
        for new in kernel.stores if dying else ():
            if first[new.buffer] != index or new.buffer in inputs:
                continue
            for old in dying:
                if sizes[old.buffer] == sizes[new.buffer] and _can_overwrite(kernel, old, new):
                    renamed[old.buffer] = renamed.get(new.buffer, new.buffer)
                    dying.remove(old)
                    break
    return [_renamed(kernel, renamed) for kernel in kernels] if renamed else [*kernels]


def assign_blocks(
    kernels: Sequence[Kernel],
    inputs: Collection[int],
    given: Sequence[int],
    sizes: Sequence[int],
    keeps_branches: bool = False,
) -> tuple[dict[int, int], list[int]]:
    """Each buffer's block, and the bytes of the blocks that follow those of the given buffers.

    It goes from last to first, so a result's block serves temporaries until the result is made.
    Kernels that share a block run in turn. With `keeps_branches`, independent ones seldom do.
    """
    first, _ = _lives(kernels)
    blocks = {buffer: index for index, buffer in enumerate(given)}
    room = [sizes[buffer] for buffer in given]  # of each block
    # By the bit length of their room: blocks, each with the kernel that next uses it.
    spare: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    followers = _followers(kernels, first) if keeps_branches else None

    def take(size: int, index: int) -> int:
        """A spare block of about that size, or else a new one. Only scratch can grow."""
        usable = [
            (x, user)
            for bits in range(size.bit_length() - 1, size.bit_length() + 2)
            for x, user in reversed(spare[bits][-_RECENT:])
            if room[x] <= 2 * size <= 4 * room[x] and (size <= room[x] or x >= len(given))
        ]
        if followers and size <= _BRANCH_BYTES:
            own = followers[index]
            free = [x for x in usable if x[1] - index >= _HORIZON or own >> x[1] - index & 1]
            usable = free or usable[_BRANCHES - 1 :][-1:]
        if not usable:
            room.append(size)
            return len(room) - 1
        block, user = min(usable, key=lambda x: (room[x[0]] < size, abs(room[x[0]] - size), x[1]))
        listed = spare[room[block].bit_length()]
        del listed[listed.index((block, user), -_RECENT)]
        room[block] = max(room[block], size)
        return block

    for index in reversed(range(len(kernels))):
        buffers = _buffers(kernels[index])
        for buffer in buffers:
            if buffer not in blocks:
                blocks[buffer] = take(sizes[buffer], index)
        for buffer in buffers:
            if first[buffer] == index and buffer not in inputs:
                spare[room[blocks[buffer]].bit_length()].append((blocks[buffer], index))
    return blocks, room[len(given) :]


def _followers(kernels: Sequence[Kernel], buffers: Collection[int]) -> list[int]:
    """For each kernel, a bit for each later one that waits for it, by its distance."""
    masks, within = [1] * len(kernels), (1 << _HORIZON) - 1
    after = dependencies(kernels, {x: x for x in buffers})
    for index in reversed(range(len(kernels))):
        for earlier in after[index]:
            if index - earlier < _HORIZON:
                masks[earlier] |= masks[index] << index - earlier & within
    return masks


def dependencies(kernels: Sequence[Kernel], blocks: Mapping[int, int]) -> list[tuple[int, ...]]:
    """For each kernel, the earlier ones that must have ended."""
    writer: dict[int, int] = {}
    readers: defaultdict[int, list[int]] = defaultdict(list)
    after = []
    for index, kernel in enumerate(kernels):
        read, written = ({blocks[x.buffer] for x in xs} for xs in (kernel.loads, kernel.stores))
        earlier = {writer[block] for block in read | written if block in writer}
        for block in written:
            earlier.update(readers.pop(block, ()))
            writer[block] = index
        for block in read - written:
            readers[block].append(index)
        after.append(tuple(sorted(earlier)))
    return after


def _buffers(kernel: Kernel) -> list[int]:
    return [*{view.buffer: None for view in (*kernel.loads, *kernel.stores)}]


def _lives(kernels: Sequence[Kernel]) -> tuple[dict[int, int], dict[int, int]]:
    """The first and the last kernel that uses each buffer."""
    uses = [(buffer, index) for index, kernel in enumerate(kernels) for buffer in _buffers(kernel)]
    return dict(reversed(uses)), dict(uses)


def _can_overwrite(kernel: Kernel, old: View, new: View) -> bool:
    if kernel.library_call or old.layout != new.layout:
        return False
    pair = old.buffer, new.buffer
    if sum(x.buffer in pair for x in (*kernel.loads, *kernel.stores)) > 2:
        return False
    is_written = False
    for node in kernel.nodes:
        if old in node.inputs and (is_written or isinstance(node, Shift)):
            return False
        if node.output == new:
            if isinstance(node, Reduce):
                return False
            is_written = True
    return True


def _renamed(kernel: Kernel, names: Mapping[int, int]) -> Kernel:
    def view(x: Any) -> Any:
        return View(names[x.buffer], x.layout) if type(x) is View and x.buffer in names else x

    def views(xs: Sequence[Any]) -> Any:
        return tuple(map(view, xs))

    def node(x: Node) -> Node:
        return x._replace(inputs=views(x.inputs), output=view(x.output))

    if (call := kernel.library_call) is not None:
        call = call._replace(inputs=views(call.inputs), outputs=views(call.outputs))
    nodes = tuple(map(node, kernel.nodes))
    return Kernel(kernel.shape, nodes, views(kernel.loads), views(kernel.stores), call)
