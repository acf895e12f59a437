"""The independent pieces into which a kernel cuts its work, for whoever calls it to run."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

Piece: TypeAlias = Callable[[], object]
RunPieces: TypeAlias = Callable[[Iterable[Piece]], None]


def run_serially(pieces: Iterable[Piece]) -> None:
    """How a kernel's pieces run where there are no workers to share them with."""
    for piece in pieces:
        piece()


def slices_of(size: int, step: int) -> list[slice]:
    """An axis in slices of this length, as the engine cuts it. The last may be shorter."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
