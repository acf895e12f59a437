"""Finding the inputs of a replay that share memory which it writes.

A program assumes that its buffers lie apart, so a replay with such inputs goes op by op.
"""

from collections.abc import Collection, Sequence

from runnext.memory.footprint import Footprint
from runnext.memory.history import AccessHistory
from runnext.memory.layout import address
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST


def overlapping(tensors: Sequence[Tensor], written: Collection[int]) -> set[int]:
    """The positions of the tensors that overlap another, if either is `written`. May list more."""
    groups: dict[AccessHistory, list[int]] = {}
    for at, x in enumerate(tensors):
        groups.setdefault(x._storage.history, []).append(at)
    found: set[int] = set()
    for group in groups.values():
        if len(group) < 2 or not any(at in written for at in group):
            continue
        if (footprints := _footprints([tensors[at] for at in group])) is None:
            found.update(group)
            continue
        earlier: list[tuple[Footprint, int]] = []  # those that reach past the present start
        for ours, at in sorted(zip(footprints, group, strict=True)):
            earlier = [x for x in earlier if x[0].end > ours.start]
            for theirs, other in earlier:
                if (at in written or other in written) and ours.overlaps(theirs):
                    found.update((at, other))
            earlier.append((ours, at))
    return found


def _footprints(tensors: Sequence[Tensor]) -> list[Footprint] | None:
    """None if their addresses cannot be compared."""
    starts = [0] * len(tensors)
    if len({x._storage for x in tensors}) > 1:
        borrowed = [x._storage.borrowed for x in tensors]
        if not all(borrowed) or len({x.shift for x in borrowed if x}) > 1:
            return None
        starts = [address(x._storage.replicas[HOST].buffer) for x in tensors]
    return [
        Footprint.of(start + x.offset, x.shape, x.strides, x.dtype.itemsize)
        for start, x in zip(starts, [x._final_layout() for x in tensors], strict=True)
    ]
