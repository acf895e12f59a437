"""Runs a script or a module in a process of its own, with every executor traced."""

import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from runnext.tracing import perfetto, whole_process
from runnext.tracing.spans import build_timeline
from runnext.tracing.summary import summarize
from runnext.tracing.trace import DEFAULT_MAX_EVENTS
from runnext_stress.plotting import output_path, picture_path
from runnext_stress.profile.picture import draw
from runnext_stress.script_arguments import ScriptArguments

_INTERRUPTED = 130


def profile(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    arguments: ScriptArguments = None,
    is_module: Annotated[
        bool, typer.Option("-m", "--module", help="Run a module, as python -m does.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(dir_okay=False, callback=output_path, help="Save a trace for Perfetto."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, callback=picture_path, help="Draw the timeline."),
    ] = None,
    max_events: Annotated[
        int,
        typer.Option(
            min=1, max=10**9, help="How many of the latest events to keep; a task makes three."
        ),
    ] = DEFAULT_MAX_EVENTS,
) -> None:
    """Run a script, and show its time and bytes by op and by line, and its critical path."""
    if not is_module:
        _check_script(Path(script), output)
    if output is not None and output.suffix == ".py":  # it may be the module, or one that it uses
        raise typer.BadParameter("a trace cannot replace Python source", param_hint="--output")
    with TemporaryDirectory() as folder:
        file = Path(folder, "log")
        command = [sys.executable, "-m" if is_module else "--", script, *(arguments or [])]
        status = _run(command, whole_process.request(file, max_events))
        recording, explanations = whole_process.collect(file) or (None, [])
    for explanation in explanations:
        typer.echo(f"\n{explanation}")
    if recording is not None and recording.executors:
        timeline = build_timeline(recording)
        if output is not None:
            perfetto.save(timeline, output)
        if plot is not None:
            draw(timeline, Path(script).name, plot)
        typer.echo(f"\n{summarize(timeline)}")
    elif not status and not explanations:
        raise typer.BadParameter(
            "it made no runnext.Executor and used no parallel, or skipped Python's exit",
            param_hint="script",
        )
    raise typer.Exit(
        _INTERRUPTED if status in (_INTERRUPTED, -signal.SIGINT) else int(bool(status))
    )


def _check_script(script: Path, output: Path | None) -> None:
    if not script.exists() or script.is_dir():
        raise typer.BadParameter(
            f"there is no file {str(script)!r}; to run a module, use -m", param_hint="script"
        )
    if output is not None and output.resolve() == script.resolve():
        raise typer.BadParameter("that is the script itself", param_hint="--output")


def _run(command: list[str], environment: dict[str, str]) -> int:
    """The terminal sends Ctrl-C to both processes. This one ignores it, to report afterwards."""
    # Not `SIG_IGN`, which the child would inherit.
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.call(command, env=environment)
    finally:
        signal.signal(signal.SIGINT, before)
