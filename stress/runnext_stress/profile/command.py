"""Runs a script with every executor traced."""

import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from runnext.tracing import perfetto, whole_process
from runnext.tracing.replaying import replay
from runnext.tracing.summary import summarize
from runnext.tracing.trace import DEFAULT_MAX_EVENTS
from runnext_stress.plotting import output_path, picture_path
from runnext_stress.profile.picture import draw
from runnext_stress.script_arguments import ScriptArguments, ScriptPath

_INTERRUPTED = 130


def profile(
    script: ScriptPath,
    arguments: ScriptArguments = None,
    output: Annotated[
        Path | None,
        typer.Option(dir_okay=False, callback=output_path, help="Save a trace for Perfetto."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, callback=picture_path, help="Draw the timeline."),
    ] = None,
    max_events: Annotated[
        int, typer.Option(min=1, max=10**9, help="The latest are kept; a task makes three.")
    ] = DEFAULT_MAX_EVENTS,
) -> None:
    """Run a script, and show its time and bytes by op and by line, and its critical path."""
    if output is not None and output.resolve() == script.resolve():
        raise typer.BadParameter("that is the script itself", param_hint="--output")
    with TemporaryDirectory() as folder:
        file = Path(folder, "log")
        command = [sys.executable, "--", str(script), *(arguments or [])]
        status = _run(command, whole_process.request(file, max_events))
        recording, explanations = whole_process.collect(file) or (None, [])
    for explanation in explanations:
        typer.echo(f"\n{explanation}")
    if recording is not None and recording.executors:
        timeline = replay(recording)
        if output is not None:
            perfetto.save(timeline, output)
        if plot is not None:
            draw(timeline, script.name, plot)
        typer.echo(f"\n{summarize(timeline)}")
    elif not status and not explanations:
        raise typer.BadParameter(
            "it made no runnext.Executor and used no parallel, or skipped Python's exit",
            param_hint="script",
        )
    raise typer.Exit(
        _INTERRUPTED if status in (_INTERRUPTED, -signal.SIGINT) else int(bool(status))
    )


def _run(command: list[str], environment: dict[str, str]) -> int:
    """Ctrl-C reaches the script too, and is for it alone to act on."""
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.call(command, env=environment)
    finally:
        signal.signal(signal.SIGINT, before)
