"""The arguments of the commands that run a user's script."""

from pathlib import Path
from typing import Annotated

import typer

ScriptPath = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python file.")]
ScriptArguments = Annotated[
    list[str] | None, typer.Argument(help="The script's own; put -- before them.")
]
