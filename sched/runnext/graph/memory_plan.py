"""Which block of memory each buffer lies in. Buffers whose lives do not overlap share one."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runnext.graph.fuse import Kernel
from runnext.graph.ir import LibraryCall, Node, Reduce, Shift, View


def update_in_place(
    kernels: Sequence[Kernel], inputs: Collection[int], given: Collection[int], sizes: Sequence[int]
) -> list[Kernel]:
    """Where a kernel reads a temporary for the last time and makes its like, the two become one."""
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
    kernels: Sequence[Kernel], inputs: Collection[int], given: Sequence[int], sizes: Sequence[int]
) -> tuple[dict[int, int], list[int]]:
    """Each buffer's block, and the bytes of the blocks that follow those of the given buffers.

    It goes from last to first, so a result's block serves temporaries until the result is made.
    """
    first, _ = _lives(kernels)
    blocks = {buffer: index for index, buffer in enumerate(given)}
    room = [sizes[buffer] for buffer in given]  # of each block
    spare: list[int] = []

    def take(size: int) -> int:
        """A spare block of about that size, or else a new one. Only scratch can grow."""
        near = [x for x in reversed(spare) if room[x] <= 2 * size and size <= 2 * room[x]]
        usable = [x for x in near if size <= room[x] or x >= len(given)]
        if not usable:
            room.append(size)
            return len(room) - 1
        block = min(usable, key=lambda x: (room[x] < size, abs(room[x] - size)))
        spare.remove(block)
        room[block] = max(room[block], size)
        return block

    for index in reversed(range(len(kernels))):
        buffers = _buffers(kernels[index])
        for buffer in buffers:
            if buffer not in blocks:
                blocks[buffer] = take(sizes[buffer])
        for buffer in buffers:
            if first[buffer] == index and buffer not in inputs:
                spare.append(blocks[buffer])
    return blocks, room[len(given) :]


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
        call = LibraryCall(views(call.inputs), views(call.outputs), call.origin)
    nodes = tuple(map(node, kernel.nodes))
    return Kernel(kernel.shape, nodes, views(kernel.loads), views(kernel.stores), call)
