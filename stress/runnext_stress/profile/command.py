"""Runs a script with every executor traced."""

import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from runnext.core.process import PROCESS
from runnext.tracing import perfetto
from runnext.tracing.replaying import replay
from runnext.tracing.summary import summarize
from runnext.tracing.trace import DEFAULT_MAX_EVENTS, trace_process
from runnext_stress.plotting import output_path, picture_path
from runnext_stress.profile.picture import draw

_INTERRUPTED = 130


def profile(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python file.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own; put -- before them.")
    ] = None,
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
    log, folder, process = trace_process(max_events), os.getcwd(), os.getpid()
    try:
        status = _run(script, arguments or [])
        PROCESS.finish_work()
    except KeyboardInterrupt:
        for scheduler in PROCESS.schedulers.members():
            scheduler.close(cancel=True)
        status = _INTERRUPTED
    if os.getpid() != process:  # the script forked
        raise typer.Exit(status)
    recording = log.so_far()
    if not recording.executors and not status:
        raise typer.BadParameter("it made no runnext.Executor to profile", param_hint="script")
    if recording.executors:
        os.chdir(folder)
        timeline = replay(recording)
        typer.echo(f"\n{summarize(timeline)}", sys.__stdout__)
        if output is not None:
            perfetto.save(timeline, output)
        if plot is not None:
            draw(timeline, script.name, plot)
    raise typer.Exit(status)


def _run(script: Path, arguments: list[str]) -> int:
    """As Python would. Returns our own exit code."""
    path = str(script.absolute())
    sys.argv = [path, *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            typer.echo(stop.code, err=True)
        return int(stop.code not in (None, 0))
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0
