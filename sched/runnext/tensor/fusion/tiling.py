"""How a shape is cut into tiles. It follows from the shape alone, never from the workers."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeAlias

# A few tiles of doubles stay in cache, and each call is long beside a handover of the GIL.
TILE_ELEMENTS = 1 << 16
# Setting up a pass holds the GIL for about as long as the kernels of this many tiles take.
WORTHWHILE_TILES = 8
_ALIGNED_ROWS = 64
_PIECES = 64
_PIECE_TILES = 16  # so that two workers seldom fault in the same huge page
_TERMS_PER_PARTIAL = 32  # which bounds the partial results at about 3% of the operand

Index: TypeAlias = tuple[Any, ...]


class Tiling(NamedTuple):
    """A tile takes `rows` along the last of the `lead` axes, one of each before, and all after."""

    lead: tuple[int, ...] = ()  # empty if the whole is one tile
    rows: int = 1

    @property
    def count(self) -> int:  # type: ignore[override]
        return prod(self.lead[:-1]) * -(-self.lead[-1] // self.rows) if self.lead else 1


class Closing(NamedTuple):
    """How a reduction across tiles is put together."""

    axes: tuple[int, ...]  # the lead axes that it reduces
    segments: int  # partial results for each element of the outcome


class Piece(NamedTuple):
    """The tiles that one worker takes at a time, and runs in order."""

    tiles: Sequence[Index]
    segment: int = 0


def is_large(shape: Sequence[int]) -> bool:
    return prod(shape) > TILE_ELEMENTS


def is_worth_a_pass(shape: Sequence[int]) -> bool:
    """For tensors, whose smaller ops can run beside each other instead."""
    return is_large(shape) and prod(shape) >= WORTHWHILE_TILES * TILE_ELEMENTS


def tiling_for(shape: tuple[int, ...]) -> Tiling:
    """`shape` runs from the slowest axis in memory to the fastest."""
    cell = 1
    for axis in reversed(range(len(shape))):
        size = shape[axis]
        if cell * size > TILE_ELEMENTS:
            rows = -(-size // -(-size // (TILE_ELEMENTS // cell)))  # of about equal tiles
            if rows > _ALIGNED_ROWS**2:
                rows += -rows % _ALIGNED_ROWS
            return Tiling(shape[: axis + 1], rows)
        cell *= size
    return Tiling()


def closing_for(shape: tuple[int, ...], reduced: tuple[int, ...], tiling: Tiling) -> Closing | None:
    """None if each tile has all the terms of its part of the outcome."""
    axes = tuple(axis for axis in reduced if axis < len(tiling.lead))
    if not axes:
        return None
    per_lane = prod(len(cuts) for axis, cuts in enumerate(_cuts(tiling)) if axis in axes)
    affordable = max(2, prod(shape[axis] for axis in reduced) // _TERMS_PER_PARTIAL)
    return Closing(axes, min(per_lane, affordable, -(-_PIECES * per_lane // tiling.count)))


def pieces_of(tiling: Tiling, closing: Closing | None) -> list[Piece]:
    cuts = _cuts(tiling)
    if closing is None:
        return _shrinking_runs(list(product(*cuts)))
    # A lane is all the tiles that add to one part of the outcome.
    choices = [
        [cut] if axis in closing.axes else [[x] for x in cut] for axis, cut in enumerate(cuts)
    ]
    pieces = []
    for lane in product(*choices):
        tiles = list(product(*lane))
        for segment in range(closing.segments):
            start, end = (len(tiles) * n // closing.segments for n in (segment, segment + 1))
            pieces.append(Piece(tiles[start:end], segment))
    return pieces


def _cuts(tiling: Tiling) -> list[Sequence[Any]]:
    *outer, last = tiling.lead
    starts = range(0, last, tiling.rows)
    return [*map(range, outer), [slice(at, min(at + tiling.rows, last)) for at in starts]]


def _shrinking_runs(tiles: list[Index]) -> list[Piece]:
    """Short ones last, so that the workers end together."""
    pieces, start = [], 0
    while start < len(tiles):
        length = min(max((len(tiles) - start) // 8, 1), _PIECE_TILES)
        pieces.append(Piece(tiles[start : start + length]))
        start += length
    return pieces
