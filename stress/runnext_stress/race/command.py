"""`runnext race`."""

import os
import shlex
import traceback
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

import runnext
import runnext_stress
from runnext.exploring import DEFAULT_RUNS
from runnext.race.detector.masking import Suspicion
from runnext.race.findings import RaceError
from runnext.race.modes import DEFAULT_TIMEOUT
from runnext.race.search.attempts import Attempt
from runnext.race.search.explorer import Search
from runnext.race.search.strategies import Recipe
from runnext.race.search.tokens import parse
from runnext_stress.race.script import Script
from runnext_stress.script_arguments import ScriptArguments, ScriptPath

_OUR_FOLDERS = tuple(f"{Path(x.__path__[0])}{os.sep}" for x in (runnext, runnext_stress))
_ERROR_LINES = 20


def race(
    script: ScriptPath,
    arguments: ScriptArguments = None,
    runs: Annotated[int, typer.Option(min=1, help="Schedules to try.")] = DEFAULT_RUNS,
    seed: Annotated[int, typer.Option(min=0, help="Picks the schedules.")] = 0,
    timeout: Annotated[
        float, typer.Option(min=0.01, max=1e6, help="Seconds that one step may spend blocked.")
    ] = DEFAULT_TIMEOUT,
    ignore_output: Annotated[
        bool, typer.Option("--ignore-output", help="Do not compare what it prints.")
    ] = False,
    replay: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="Run the schedule of a failure.")
    ] = None,
) -> None:
    """Run a script under many schedules, and report a race, a deadlock or a failure."""
    try:
        program = Script(script, arguments or [], timeout)
    except (SyntaxError, ValueError) as error:
        raise typer.BadParameter(f"it is not valid Python: {error}", param_hint="script") from None
    program.compares_output = not ignore_output
    try:
        if replay is None:
            _explore(program, runs, seed)
        else:
            _replay(program, replay)
    except RaceError as error:
        if error.__cause__ is not None:
            _show_cause(program, error)
        typer.echo(f"FAILED: {error}")
        raise typer.Exit(1) from None
    if not program.made_executor:
        raise typer.BadParameter("it made no runnext.Executor to explore", param_hint="script")
    typer.echo(f"passed under {runs:,} schedule{'s' * (runs > 1)}" if replay is None else "passed")


def _explore(program: Script, runs: int, seed: int) -> None:
    console = Console(stderr=True)
    console.file = console.file  # this one, and not the script's stand-in for it
    with Progress(
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as progress:
        bar = progress.add_task("schedules", total=runs)

        def attempt(recipe: Recipe, veiled: Suspicion | None) -> Attempt:
            progress.update(bar, completed=program.runs, refresh=True)
            return program.attempt(recipe, veiled)

        search = Search(attempt, program.path.name, 0, lambda token: _advice(program, token))
        try:
            search.explore(runs, seed)
            return
        except RaceError as error:
            if not (program.compares_output and parse(error.token).is_of_nondeterminism):
                raise
        program.compares_output, program.runs = False, 0
        search.explore(runs, seed)
    typer.echo("What it prints varies by itself, so that was not compared.")


def _replay(program: Script, text: str) -> None:
    search = Search(program.attempt, program.path.name, 0, lambda token: _advice(program, token))
    try:
        program.is_quiet = parse(text).compares
        search.replay(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--replay") from None


def _advice(program: Script, token: str) -> str:
    words = ["runnext", "race", str(program.path), "--replay", token]
    if program.timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", f"{program.timeout:g}"]
    if not program.compares_output:
        words.append("--ignore-output")
    if program.arguments:
        words += ["--", *program.arguments]
    return f"Replay: {shlex.join(words)}"


def _show_cause(program: Script, error: RaceError) -> None:
    """What Python would have printed."""
    if program.is_quiet:
        program.attempt(parse(error.token).recipe)  # the latest run may have been one that passed
        for line in program.errors.lines()[-_ERROR_LINES:]:
            typer.echo(line, err=True)
    if error.__cause__ is None or isinstance(error.__cause__, SystemExit):
        return
    report = traceback.TracebackException.from_exception(error.__cause__)
    parts = [report]
    for part in parts:
        part.stack[:] = [x for x in part.stack if not x.filename.startswith(_OUR_FOLDERS)]
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    typer.echo("".join(report.format()), err=True)
