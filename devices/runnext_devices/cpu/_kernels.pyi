"""Fused kernels on the host. `kernels.h` says what the words mean."""

from collections.abc import Sequence
from typing import NewType

Code = NewType("Code", object)
Stage = NewType("Stage", object)
Run = NewType("Run", object)

def make_code(words: tuple[int, ...], owners: object, /) -> Code: ...
def make_stage(grid: tuple[int, ...], plain: Code, /) -> Stage: ...
def swap_in(stage: Stage, compiled: Code, /) -> None:
    """Tiles that begin from now on use it, even those of a run that is under way."""

def make_run(nodes: int, scalars: tuple[object, ...], partial_bytes: int, /) -> Run: ...
def make_tiles(stage: Stage, run: Run, addresses: Sequence[int], /) -> object:
    """A capsule named "runnext.tiles"."""

def run_tile(tiles: object, tile: int, /) -> None: ...
def flags_of(run: Run, /) -> bytes:
    """NumPy's floating-point flags, by node."""

def read_call_info(capsule: object, /) -> tuple[int, int, int, int, int]:
    """A ufunc loop's function, context and data, whether it needs Python, and if it is quiet."""

def find_loop(name: str, /) -> int:
    """The address of one of the extension's own loops, or 0."""
