"""`runnext race`."""

import os
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

import runnext
import runnext_stress
from runnext.core.lowlevel import printable
from runnext.exploring import DEFAULT_RUNS
from runnext.race.detector.masking import CandidateRace
from runnext.race.findings import RaceError
from runnext.race.modes import DEFAULT_TIMEOUT
from runnext.race.search.attempts import Attempt
from runnext.race.search.explorer import Search
from runnext.race.strategies import ScheduleSpec
from runnext.race.switching import SWITCHES, Switching
from runnext.race.tokens import parse
from runnext_stress.quoting import shell_command
from runnext_stress.race.plain_run import run_plainly
from runnext_stress.race.script import Script, importing_from
from runnext_stress.race.targets import BadTarget, Target, file_target, module_target
from runnext_stress.script_arguments import ScriptArguments

_OUR_FOLDERS = tuple(f"{Path(x.__path__[0])}{os.sep}" for x in (runnext, runnext_stress))
_ERROR_LINES = 20


def race(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    arguments: ScriptArguments = None,
    is_module: Annotated[
        bool, typer.Option("-m", "--module", help="Run a module, as python -m does.")
    ] = False,
    runs: Annotated[int, typer.Option(min=1, help="Schedules to try.")] = DEFAULT_RUNS,
    seed: Annotated[int, typer.Option(min=0, help="Picks the schedules.")] = 0,
    switch: Annotated[
        str, typer.Option(metavar="|".join(SWITCHES), help="Where threads and tasks take turns.")
    ] = Switching().switch,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also switch inside this installed library."),
    ] = None,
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
    """Run a script under many schedules, and report a race, a deadlock or a failure.

    If all of them pass, run it once more under plain Python, with real sleeps and timeouts.
    """
    try:
        switching = Switching.checked(switch, include or [])
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    program = Script(_find(script, is_module), arguments or [], timeout)
    program.compares_output = not ignore_output
    try:
        unseen = (
            _explore(program, switching, runs, seed) if replay is None else _replay(program, replay)
        )
    except RaceError as error:
        if error.__cause__ is not None:
            _show_cause(program, error)
        typer.echo(f"FAILED: {error}")
        raise typer.Exit(1) from None
    if not program.is_concurrent:
        what = (
            "it started no thread and made no runnext.Executor to explore. An import is one step, "
            "so if a module starts threads as it is imported, run that module instead"
        )
        if switch == "tasks":
            what = "it made no runnext.Executor, and --switch tasks does not explore threads"
        raise typer.BadParameter(what, param_hint="script")
    if replay is None:
        unseen += _require_plain_pass(program)
    typer.echo(f"passed under {runs:,} schedule{'s' * (runs > 1)}" if replay is None else "passed")
    for sentence in unseen:
        typer.echo(sentence)


def _find(script: str, is_module: bool) -> Target:
    try:
        if not is_module:
            return file_target(Path(script))
        with importing_from(Path.cwd()):
            return module_target(script)
    except BadTarget as error:
        raise typer.BadParameter(str(error), param_hint="script") from None


def _explore(program: Script, switching: Switching, runs: int, seed: int) -> list[str]:
    """Returns what the schedules could not see."""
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

        def attempt(spec: ScheduleSpec, masked: CandidateRace | None) -> Attempt:
            progress.update(bar, completed=program.runs, refresh=True)
            return program.attempt(spec, masked)

        search = Search(attempt, program.target.name, 0, partial(_advice, program), switching)
        try:
            search.explore(runs, seed)
            return search.unseen()
        except RaceError as error:
            # An exception that comes and goes has nothing to do with what is printed.
            varies = parse(error.token).is_of_nondeterminism and error.__cause__ is None
            if not (program.compares_output and varies):
                raise
        program.compares_output, program.runs = False, 0
        search.explore(runs, seed)
    return [*search.unseen(), "What it prints varies by itself, so that was not compared."]


def _require_plain_pass(program: Script) -> list[str]:
    words = [*program.target.words, *program.arguments]
    seconds = program.timeout + program.longest_run
    notice = f"Running it once more under plain Python, for up to {seconds:.1f} s"
    with Console(stderr=True).status(notice):
        plain = run_plainly(words, seconds)
    if plain.failure is not None:
        _show_errors(plain.errors)
        typer.echo(f"FAILED: under plain Python {plain.failure}, though no schedule failed.")
        typer.echo("Look for a timeout that is too short, or code that runs as a single step.")
        typer.echo(f"Run it with: {shell_command([sys.executable, *words])}")
        raise typer.Exit(1)
    if plain.exit_code is None:
        return [
            f"A run under plain Python did not end within {seconds:.1f} s, and was killed. "
            "It may be slow, or it may hang. Raise --timeout to wait for it."
        ]
    return []


def _replay(program: Script, text: str) -> list[str]:
    search = Search(program.attempt, program.target.name, 0, partial(_advice, program))
    try:
        program.is_quiet = parse(text).compares
        search.replay(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--replay") from None
    return search.unseen()


def _advice(program: Script, token: str) -> str:
    words = ["runnext", "race", *program.target.words, "--replay", token]
    if program.timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", f"{program.timeout:g}"]
    if not program.compares_output:
        words.append("--ignore-output")
    if program.arguments:
        words += ["--", *program.arguments]
    return f"Replay: {shell_command(words)}"


def _show_errors(lines: list[str]) -> None:
    for line in lines[-_ERROR_LINES:]:
        typer.echo(printable(line.expandtabs()), err=True)


def _show_cause(program: Script, error: RaceError) -> None:
    """What Python would have printed."""
    if program.is_quiet:
        program.attempt(parse(error.token).spec)  # the latest run may have been one that passed
        _show_errors(program.errors.lines())
    if error.__cause__ is None or isinstance(error.__cause__, SystemExit):
        return
    report = traceback.TracebackException.from_exception(error.__cause__)
    parts = [report]
    for part in parts:
        part.stack[:] = [x for x in part.stack if not x.filename.startswith(_OUR_FOLDERS)]
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    typer.echo("".join(report.format()), err=True)
