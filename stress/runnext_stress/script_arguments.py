"""The arguments of the commands that run a user's script."""

from typing import Annotated

import typer

ScriptArguments = Annotated[
    list[str] | None, typer.Argument(help="The script's own; put -- before them.")
]
