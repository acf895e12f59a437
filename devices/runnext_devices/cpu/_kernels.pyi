"""Fused kernels on the host. `kernels.h` says what the words mean."""

from collections.abc import Callable
from typing import Any, NewType, TypeAlias

Code = NewType("Code", object)
Stage = NewType("Stage", object)
Template = NewType("Template", object)
Run = NewType("Run", object)
Convert: TypeAlias = Callable[[Any, Any], object]  # a number and a dtype, to a NumPy scalar

def make_code(words: tuple[int, ...], owners: object, /) -> Code: ...
def make_stage(grid: tuple[int, ...], plain: Code, /) -> Stage: ...
def swap_in(stage: Stage, compiled: Code, /) -> None:
    """Tiles that begin from now on use it, even those of a run that is under way."""

def make_template(
    words: tuple[int, ...], stages: tuple[Stage, ...], image: bytes, dtypes: tuple[object, ...], /
) -> Template:
    """What all runs of a program have in common. `runs.c` says what the words mean."""

def bind(
    template: Template, addresses: tuple[int, ...], scalars: tuple[Any, ...], convert: Convert, /
) -> tuple[Run, list[object]]:
    """A run, and for each stage a capsule named "runnext.tiles"."""

def run_serially(
    template: Template, addresses: tuple[int, ...], scalars: tuple[Any, ...], convert: Convert, /
) -> bytes:
    """Binds it, runs every tile on this thread, and returns its flags."""

def run_tile(tiles: object, tile: int, /) -> None: ...
def flags_of(run: Run, /) -> bytes:
    """NumPy's floating-point flags, by node. Empty if none was raised."""

def addresses_of(*arrays: object) -> tuple[int, ...]:
    """Of their first elements."""

def form_of(fewest: float, with_overlaps: bool, /, *arrays: object) -> bytes | None:
    """A key for their dtypes, layouts, alignment and writeability, and for how they may overlap.

    None if they broadcast to fewer elements than `fewest`, or one is empty, or they are too many.
    """

def read_call_info(capsule: object, /) -> tuple[int, int, int, int, int]:
    """A ufunc loop's function, context and data, whether it needs Python, and if it is quiet."""

def find_function(name: str, /) -> int:
    """The address of one of the extension's own loops or routines, or 0."""

def stream_product(a: object, b: object, result: object, /) -> bool:
    """Of matrices of float32 that fit. False if it declines; `routines.h` says when."""
