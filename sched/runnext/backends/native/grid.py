"""Cutting a kernel's loop into blocks, chunks and tiles.

A block may span several axes, or short rows and transposes would call a loop for a few elements at
a time. A *span* is all the blocks of a reduction that have the same totals, and a *chunk* is a part
of one that leaves one partial result. A sum is pairwise within a block, and a further stage adds up
the partial results. So its order follows from the shape and layout alone, and never from threads.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby
from math import prod, sqrt
from typing import NamedTuple

from runnext.memory.layout import Layout, axis_order

BLOCK = 1024  # elements of eight bytes
_VECTOR = 64  # rows are cut at multiples of it, so that NumPy's vector loops have no tails
_SHORT_VECTOR = 16
_ACROSS = 16  # the elements that a block takes along a transposed operand's own rows
_CALL_NANOSECONDS, _ROW_NANOSECONDS, _BYTES_A_NANOSECOND = 15, 5, 32

_MIN_TILE_NANOSECONDS, _MAX_TILE_NANOSECONDS = 6_000, 150_000
_WORTH_SHARING_NANOSECONDS = 30_000
_PARTIALS_RATIO = 40  # of a reduction's operand to its partial results
_MAX_CHUNK_BLOCKS = 32  # their totals are joined in turn, not pairwise
_ENOUGH_CHUNKS = 128  # for 64 threads


class Grid(NamedTuple):
    """Its axes run from the slowest to the fastest."""

    axes: tuple[int, ...]  # the kernel's; of several that are merged, the fastest
    shape: tuple[int, ...]
    block: tuple[int, ...]
    reduced: Collection[int] = ()  # among the kernel's axes
    chunk_blocks: int = 1

    def strides(self, layout: Layout) -> list[int]:
        return [layout.strides[axis] for axis in self.axes]

    def step(self, layout: Layout) -> int | None:
        """The one stride that leads through a block, if there is one."""
        step, expected = None, None
        for axis, size, block in zip(*map(reversed, self[:3]), strict=True):
            if block > 1:
                stride = layout.strides[axis]
                if step is None:
                    step = stride
                elif stride != expected:
                    return None
                expected = stride * size if block == size or not stride else None
        return step or 0

    def blocks_along(self, *, reduced: bool) -> int:
        cuts = zip(self.axes, self.shape, self.block, strict=True)
        return prod(_ceiling(n, block) for x, n, block in cuts if (x in self.reduced) == reduced)

    @property
    def span_chunks(self) -> int:
        """How many partial results each total has."""
        return _ceiling(self.blocks_along(reduced=True), self.chunk_blocks)

    def encode(self, operands: int, moving: int, nanoseconds: float) -> tuple[list[int], int]:
        """A `Grid` of kernels.h, less its operands, and the number of its tiles."""
        chunks = self.blocks_along(reduced=False) * self.span_chunks
        tile_chunks = _ceiling(chunks, _tile_count(nanoseconds * prod(self.shape)))
        span = self.blocks_along(reduced=True)
        words = [len(self.axes), operands, moving, span, self.chunk_blocks, chunks, tile_chunks]
        is_reduced = [axis in self.reduced for axis in self.axes]
        walk = sorted(range(len(self.axes)), key=is_reduced.__getitem__)
        terms = prod(size for size, x in zip(self.shape, is_reduced, strict=True) if x)
        for place, size in enumerate(self.shape):
            terms //= size if is_reduced[place] else 1
            words += size, self.block[place], terms * is_reduced[place], walk[place]
        return words, _ceiling(chunks, tile_chunks)


def _ceiling(a: int, b: int) -> int:
    return -(-a // b)


def _tile_count(nanoseconds: float) -> int:
    """More work makes for both more tiles and longer ones."""
    tile = min(max(sqrt(1_000 * nanoseconds), _MIN_TILE_NANOSECONDS), _MAX_TILE_NANOSECONDS)
    return max(round(nanoseconds / tile), 1)


def _cut(shape: Sequence[int], room: int) -> list[int]:
    """A block of at most `room` elements: the fastest axes whole, and the next in even parts."""
    block = [1] * len(shape)
    for place in reversed(range(len(shape))):
        size = shape[place]
        if size > room:
            even = _ceiling(size, _ceiling(size, room))
            unit = _VECTOR if place == len(shape) - 1 else 1
            block[place] = min(_ceiling(even, unit) * unit, room)
            break
        block[place], room = size, room // size
    return block


def shared_block(elements: int, nanoseconds: float, calls: int) -> int:
    """The most elements for a block of a loop that takes so long in all.

    A long kernel on a short array is worth sharing too, though each block repeats its calls.
    """
    parts = min(
        int(sqrt(nanoseconds / (1.5 * calls * _CALL_NANOSECONDS))), _tile_count(nanoseconds)
    )
    if nanoseconds < _WORTH_SHARING_NANOSECONDS or parts < 2:
        return elements
    return _ceiling(elements, 2 * (parts // 2) * _SHORT_VECTOR) * _SHORT_VECTOR


def for_map(
    layouts: Sequence[Layout], shifted: Sequence[Layout], widest: int, calls: int, most: int
) -> Grid:
    """`layouts` have the loop's shape, and the first wins a tie. `shifted` have their own."""
    shape, room = layouts[0].shape, min(BLOCK * 8 // widest, 2 * BLOCK, most)
    if len(shape) < 2:
        return Grid(tuple(range(len(shape))), shape, tuple(_cut(shape, room)))
    patterns = Counter(x.strides for x in (*layouts, *shifted))
    axes, sizes = _merged(shape, _common_order(patterns), patterns, may_merge=not shifted)
    grid = Grid(axes, sizes, tuple(_cut(sizes, room)))
    for strides in patterns:
        moves = [(abs(strides[axis]), place) for place, axis in enumerate(axes) if strides[axis]]
        across = min(moves)[1] if moves and strides[axes[-1]] else -1
        if across not in (-1, len(axes) - 1) and grid.block[across] < min(sizes[across], _ACROSS):
            # A transposed operand: use whole cache lines of it, too.
            taken = min(sizes[across], _ACROSS)
            block = _cut([*sizes[:across], 1, *sizes[across + 1 :]], room // taken)
            block[across] = taken
            return grid._replace(block=tuple(block))
    if prod(grid.block[:-1]) > 1:
        # Single rows may need no gathers, at the price of shorter calls.
        rows = grid._replace(block=(*[1] * (len(axes) - 1), grid.block[-1]))
        saved = sum(
            _ROW_NANOSECONDS + sizes[-1] * x.dtype.itemsize / _BYTES_A_NANOSECOND
            for x in (*layouts, *shifted)
            if grid.step(x) is None and rows.step(x) in (0, x.dtype.itemsize)
        )
        if saved > (calls + 2) * _CALL_NANOSECONDS:
            return rows
    return grid


def _common_order(patterns: Counter[tuple[int, ...]]) -> Sequence[int]:
    """A broadcast operand has no say."""
    votes: Counter[tuple[int, ...]] = Counter()
    for strides, count in patterns.items():
        if all(strides):
            votes[tuple(axis_order(strides))] += count
    return max(votes, key=votes.__getitem__) if votes else range(len(next(iter(patterns))))


def _merged(
    shape: Sequence[int],
    order: Sequence[int],
    patterns: Collection[tuple[int, ...]],
    *,
    may_merge: bool,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    axes: list[int] = []
    sizes: list[int] = []
    for axis in order:
        size = shape[axis]
        if may_merge and axes and all(x[axes[-1]] == x[axis] * size for x in patterns):
            axes.pop()
            size *= sizes.pop()
        axes.append(axis)
        sizes.append(size)
    return tuple(axes), tuple(sizes)


def for_reduction(
    operand: Layout, reduced: Collection[int], total_size: int, *, is_search: bool, is_ordered: bool
) -> Grid:
    """It fixes the order of the terms, so nothing else in the kernel may have a say."""
    # A broadcast axis counts as slow.
    axes = axis_order([stride or 1 << 62 for stride in operand.strides])
    if is_search:  # an index counts in C order
        in_order = iter(sorted(reduced))
        axes = [next(in_order) if axis in reduced else axis for axis in axes]
    shape = tuple(operand.shape[axis] for axis in axes)
    grid = Grid(tuple(axes), shape, tuple(_cut(shape, BLOCK)), reduced)
    span, spans = grid.blocks_along(reduced=True), grid.blocks_along(reduced=False)
    terms = prod(operand.shape[axis] for axis in reduced)
    most_chunks = max(terms * operand.dtype.itemsize // (_PARTIALS_RATIO * total_size), 1)
    wanted = max(_ceiling(span, _MAX_CHUNK_BLOCKS), _ceiling(_ENOUGH_CHUNKS, spans))
    chunks = 1 if is_ordered else min(wanted, most_chunks)
    return grid._replace(chunk_blocks=_ceiling(span, chunks))


def in_numpys_order(operand: Layout, reduced: Collection[int]) -> Grid:
    """For a small sum of a dense operand, which must have the same bits inline and in a graph.

    NumPy goes through its memory once, and calls its loop on each run of the fastest axes that are
    all summed or all kept.
    """
    axes = axis_order(operand.strides)
    shape = [operand.shape[axis] for axis in axes]
    runs = [len([*run]) for _, run in groupby(reversed(axes), reduced.__contains__)]
    inner, outer = len(axes) - sum(runs[:1]), len(axes) - sum(runs[:2])
    room = max(BLOCK, prod(shape[inner:])) if axes and axes[-1] in reduced else BLOCK
    grid = Grid(tuple(axes), tuple(shape), (*[1] * outer, *_cut(shape[outer:], room)), reduced)
    return grid._replace(chunk_blocks=grid.blocks_along(reduced=True))
