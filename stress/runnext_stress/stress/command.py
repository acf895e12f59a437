"""The flags of `runnext stress`."""

import json
import math
import os
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from runnext.core.lowlevel import usable_cpus
from runnext_devices.device import DeviceError
from runnext_devices.registry import open_device
from runnext_devices.sizes import parse_size
from runnext_stress.quoting import shell_command
from runnext_stress.stress import saved, settings
from runnext_stress.stress.display import Display
from runnext_stress.stress.program import invocation
from runnext_stress.stress.program.invocation import Invocation
from runnext_stress.stress.program.workload import CannotStartError, ProgramWorkload
from runnext_stress.stress.run import Limits, run
from runnext_stress.stress.settings import Mode, Round
from runnext_stress.stress.totals import Totals
from runnext_stress.stress.workload import RoundWorkload

_EXIT_CODES = {"passed": 0, "failed": 1, "interrupted": 130}
_TIME = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)")
_SECONDS_IN = {
    unit: seconds
    for seconds, units in {
        1e-9: "ns nanosecond nanoseconds",
        1e-6: "us microsecond microseconds",
        1e-3: "ms millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hour hours",
        86_400: "d day days",
        604_800: "w week weeks",
    }.items()
    for unit in units.split()
}


class StressCommand(TyperCommand):
    """Typer has no option whose value may be left out, so a bare `--faults` is given one here."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)  # the rest is a program's
        filled = [
            "--faults=all" if word == "--faults" and following.startswith("-") else word
            for word, following in zip(args[:end], [*args[1:], "-"], strict=False)
        ]
        return super().parse_args(ctx, filled + args[end:])


def _option(text: str, default: str | None = None, **details: Any) -> Any:
    return typer.Option(help=text, show_default=default or True, **details)


def stress(
    program: Annotated[
        list[str] | None,
        typer.Argument(
            help="Your script.py or command, and its arguments. Put -- before any of its flags.",
            show_default=False,
        ),
    ] = None,
    runs: Annotated[
        int | None,
        _option(
            "Rounds, or runs of a program.",
            f"{settings.DEFAULT_RUNS}, or {invocation.DEFAULT_RUNS} of a program, "
            "with no other limit",
            min=1,
        ),
    ] = None,
    duration: Annotated[
        str | None, _option("Start rounds for this long, such as 90 or 10m.", metavar="TIME")
    ] = None,
    tasks: Annotated[
        int | None, _option("Start rounds until this many tasks have run.", min=1)
    ] = None,
    tasks_and_nodes: Annotated[
        int | None, _option("Start rounds until this many tasks and engine nodes have run.", min=1)
    ] = None,
    size: Annotated[
        int | None,
        _option(
            "Tasks in a round's graph.",
            f"{settings.DEFAULT_SIZE}; {settings.DEFAULT_RACE_SIZE} in race mode",
            min=1,
        ),
    ] = None,
    seed: Annotated[int | None, _option("The first round's seed.", "random", min=0)] = None,
    workers: Annotated[
        int | None, _option("Of each round's executor.", "all CPUs, at least 2", min=1)
    ] = None,
    processes: Annotated[
        int | None, _option("Rounds to run at once.", "1; all CPUs for a program", min=1)
    ] = None,
    device: Annotated[
        str | None, _option("'cpu', a card such as 'cuda:0', or 'sim:0'.", "cpu")
    ] = None,
    mode: Annotated[
        Mode | None, _option("Who chooses the schedule.", "threads", case_sensitive=False)
    ] = None,
    faults: Annotated[
        list[str] | None,
        _option(f"Any of {', '.join(settings.Fault)}, with commas. Alone, all.", metavar="[KINDS]"),
    ] = None,
    timeout: Annotated[
        str | None,
        _option(
            "After which a round counts as hung.", f"{settings.DEFAULT_TIMEOUT}s", metavar="TIME"
        ),
    ] = None,
    max_failures: Annotated[int, _option("Start no round after this many.", min=1)] = 25,
    max_growth: Annotated[
        str | None, _option("Fail if memory grows by more, such as 32MiB.", metavar="SIZE")
    ] = None,
    replay: Annotated[
        str | None, _option("Repeat the round of a token or saved failure.", metavar="TOKEN|FILE")
    ] = None,
    output: Annotated[Path, _option("Where failures are saved.", file_okay=False)] = Path(
        "stress-failures"
    ),
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Run your program many times under shuffled schedules, and count its failures.

    With no program, check random graphs of tasks, channels and tensors against models.
    """
    with _blaming("--duration"):
        seconds = None if duration is None else _seconds(duration, math.inf)
    with _blaming("--timeout"):
        patience = None if timeout is None else math.ceil(_seconds(timeout, settings.MAX_TIMEOUT))
    if runs is None and seconds is None and tasks is None and tasks_and_nodes is None:
        runs = (
            invocation.DEFAULT_RUNS if program else settings.DEFAULT_RUNS if replay is None else 1
        )
    processes = processes or (usable_cpus() if program else 1)
    limits = Limits(runs, seconds, tasks, tasks_and_nodes, max_failures, processes)
    display = Display(sys.stderr if as_json else sys.stdout)
    graphs: dict[str, object] = {
        "size": size,
        "workers": workers,
        "device": device,
        "mode": mode,
        "faults": faults or None,
    }
    if program:
        others = {
            "tasks": tasks,
            "tasks-and-nodes": tasks_and_nodes,
            "max-growth": max_growth,
            "replay": replay,
        }
        _refuse("PROGRAM", "it runs in place of the random graphs", {**graphs, **others})
        totals = _stress_program(_invocation(program, seed, patience), limits, output, display)
        _conclude(totals, display, as_json)
    if replay is not None:
        _refuse("--replay", "it fixes the round's settings", {"seed": seed, **graphs})
        with _blaming("--replay"):
            first = _with_open_device(saved.round_to_replay(replay))
    else:
        with _blaming("--faults"):
            kinds = settings.parse_faults(",".join(faults or ["none"]))
        first = Round(
            seed=random.randrange(10**6) if seed is None else seed,
            size=size
            or (settings.DEFAULT_RACE_SIZE if mode is Mode.RACE else settings.DEFAULT_SIZE),
            workers=workers or max(2, usable_cpus()),
            device="cpu" if device is None else device,
            mode=mode or Mode.THREADS,
            faults=kinds,
        )
        with _blaming("--device"):
            first = _with_open_device(first)
    first = replace(first, timeout=patience or first.timeout)
    with _blaming("--max-growth"):
        growth = None if max_growth is None else parse_size("it", max_growth)
    workload = RoundWorkload(first, output, display, seeds_vary=replay is None)
    display.say(_heading(first, limits, seeds_vary=replay is None))
    run(workload, limits, display)
    workload.totals.check_whole_run(seeds_vary=replay is None, max_growth=growth)
    _conclude(workload.totals, display, as_json)


def _invocation(words: list[str], seed: int | None, timeout: int | None) -> Invocation:
    if seed == 0:
        raise typer.BadParameter("0 turns shuffling off, so start at 1", param_hint="--seed")
    seed = seed or random.randrange(1, 10**6)
    first = Invocation(tuple(words), seed, timeout or settings.DEFAULT_TIMEOUT)
    with _blaming("PROGRAM"):
        if os.name != "posix":
            raise ValueError("stressing one needs process groups, which Windows does not have")
        if first.is_script() and not os.path.isfile(words[0]):
            raise ValueError(f"there is no script {words[0]!r}")
    return first


def _stress_program(first: Invocation, limits: Limits, folder: Path, display: Display) -> Totals:
    workload = ProgramWorkload(first, folder, display)
    length = f"{_length(limits, 'run' if limits.runs == 1 else 'runs')} from seed {first.seed}"
    display.say(f"{length}, {limits.processes} at a time: {shell_command(first.words)}")
    try:
        run(workload, limits, display)
    except CannotStartError as error:
        raise typer.BadParameter(str(error), param_hint="PROGRAM") from None
    return workload.totals


def _conclude(totals: Totals, display: Display, as_json: bool) -> NoReturn:
    display.summary(totals)
    if as_json:
        typer.echo(json.dumps(totals.as_data(), indent=2))
    raise typer.Exit(_EXIT_CODES[totals.verdict()])


@contextmanager
def _blaming(flag: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, DeviceError) as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _refuse(beside: str, reason: str, settings: dict[str, object]) -> None:
    if given := [f"--{name}" for name, value in settings.items() if value is not None]:
        raise typer.BadParameter(f"{reason}, so leave out {', '.join(given)}", param_hint=beside)


def _with_open_device(first: Round) -> Round:
    if first.mode is Mode.RACE and first.device.strip().lower().startswith("cuda"):
        raise ValueError("race mode cannot schedule a real card; use 'sim:0'")
    return replace(first, device=open_device(first.device).name)


def _seconds(text: str, most: float) -> float:
    match = _TIME.fullmatch(text.strip().lower())
    if match is None or (unit := match[2] or "s") not in _SECONDS_IN:
        raise ValueError(f"{text!r} is not a time such as 90, 30s, 10m or 2h")
    seconds = float(match[1]) * _SECONDS_IN[unit]
    if not 0 < seconds <= most:
        bound = "" if most == math.inf else f" and at most {most:,} seconds"
        raise ValueError(f"it must be more than 0{bound}, not {text!r}")
    return seconds


def _length(limits: Limits, rounds: str) -> str:
    counts = {
        rounds: limits.runs,
        "seconds": limits.seconds,
        "tasks": limits.tasks,
        "tasks and engine nodes": limits.tasks_and_nodes,
    }
    return " or ".join(f"{count:,.15g} {unit}" for unit, count in counts.items() if count)


def _heading(first: Round, limits: Limits, *, seeds_vary: bool) -> str:
    length, seeds = _length(limits, "rounds"), "from" if seeds_vary else "of"
    parts = [f"{length} {seeds} seed {first.seed}, on {first.workers} workers and {first.device}"]
    if limits.processes > 1:
        parts.append(f"in {limits.processes} processes")
    if first.mode is not Mode.THREADS:
        parts.append(f"in {first.mode} mode")
    if first.faults:
        parts.append(f"with faults: {', '.join(first.fault_names())}")
    return ", ".join(parts)
