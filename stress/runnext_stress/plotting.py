"""Options and figures for the commands that draw. Matplotlib is optional, so it loads on use."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def output_path(given: Path | None) -> Path | None:
    """Checks an option that names a file to write, so that a long run is not made in vain."""
    if given is None:
        return None
    path = given.expanduser().absolute()
    if not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {str(path.parent)!r}")
    return path


def picture_path(given: Path | None) -> Path | None:
    if given is not None and given.suffix.lower() not in _SUFFIXES:
        raise typer.BadParameter(f"its name must end in one of {', '.join(_SUFFIXES)}")
    if given is not None and find_spec("matplotlib") is None:
        raise typer.BadParameter("it needs Matplotlib, which the 'plot' extra has")
    return output_path(given)


def new_figure(height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(10, height), dpi=120, layout="constrained")
