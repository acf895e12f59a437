"""The flags of `runnext stress`."""

import json
import math
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from runnext.core.lowlevel import usable_cpus
from runnext_devices.device import DeviceError
from runnext_devices.registry import open_device
from runnext_devices.sizes import parse_size
from runnext_stress.stress import plan, saved
from runnext_stress.stress.display import Display
from runnext_stress.stress.plan import Mode, Round
from runnext_stress.stress.run import Campaign, run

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
        filled = [
            "--faults=all" if word == "--faults" and following.startswith("-") else word
            for word, following in zip(args, [*args[1:], "-"], strict=False)
        ]
        return super().parse_args(ctx, filled)


def _option(text: str, default: str | None = None, **details: Any) -> Any:
    return typer.Option(help=text, show_default=default or True, **details)


def stress(
    runs: Annotated[
        int | None, _option("Rounds to run.", f"{plan.DEFAULT_RUNS}, with no other limit", min=1)
    ] = None,
    duration: Annotated[
        str | None, _option("Start rounds for this long, such as 90 or 10m.", metavar="TIME")
    ] = None,
    tasks: Annotated[int | None, _option("Start rounds until this many have run.", min=1)] = None,
    size: Annotated[
        int | None,
        _option(
            "Tasks in a round's graph.",
            f"{plan.DEFAULT_SIZE}; {plan.DEFAULT_RACE_SIZE} in race mode",
            min=1,
        ),
    ] = None,
    seed: Annotated[int | None, _option("The first round's seed.", "random", min=0)] = None,
    workers: Annotated[
        int | None, _option("Of each round's executor.", "all CPUs, at least 2", min=1)
    ] = None,
    processes: Annotated[int, _option("Rounds to run at once.", min=1)] = 1,
    device: Annotated[
        str | None, _option("'cpu', a card such as 'cuda:0', or 'sim:0'.", "cpu")
    ] = None,
    mode: Annotated[
        Mode | None, _option("Who chooses the schedule.", "threads", case_sensitive=False)
    ] = None,
    faults: Annotated[
        list[str] | None,
        _option(f"Any of {', '.join(plan.Fault)}, with commas. Alone, all.", metavar="[KINDS]"),
    ] = None,
    timeout: Annotated[
        str | None,
        _option("After which a round counts as hung.", f"{plan.DEFAULT_TIMEOUT}s", metavar="TIME"),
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
    """Run random graphs of tasks, channels and tensors, and check them against models."""
    if replay is not None:
        _refuse_beside_replay(
            seed=seed, size=size, workers=workers, device=device, mode=mode, faults=faults or None
        )
        with _blaming("--replay"):
            first = _with_open_device(saved.round_to_replay(replay))
    else:
        with _blaming("--faults"):
            kinds = plan.parse_faults(",".join(faults or ["none"]))
        first = Round(
            seed=random.randrange(10**6) if seed is None else seed,
            size=size or (plan.DEFAULT_RACE_SIZE if mode is Mode.RACE else plan.DEFAULT_SIZE),
            workers=workers or max(2, usable_cpus()),
            device="cpu" if device is None else device,
            mode=mode or Mode.THREADS,
            faults=kinds,
        )
        with _blaming("--device"):
            first = _with_open_device(first)
    if timeout is not None:
        with _blaming("--timeout"):
            first = replace(first, timeout=math.ceil(_seconds(timeout, plan.MAX_TIMEOUT)))
    with _blaming("--duration"):
        seconds = None if duration is None else _seconds(duration, math.inf)
    with _blaming("--max-growth"):
        growth = None if max_growth is None else parse_size("it", max_growth)
    if runs is None and seconds is None and tasks is None:
        runs = plan.DEFAULT_RUNS if replay is None else 1
    campaign = Campaign(
        runs=runs,
        seconds=seconds,
        tasks=tasks,
        max_failures=max_failures,
        max_growth=growth,
        first=first,
        seeds_vary=replay is None,
        processes=processes,
        folder=output,
    )
    display = Display(sys.stderr if as_json else sys.stdout)
    display.say(_heading(campaign))
    tally = run(campaign, display)
    display.summary(tally)
    if as_json:
        typer.echo(json.dumps(tally.as_data(), indent=2))
    raise typer.Exit(_EXIT_CODES[tally.verdict()])


@contextmanager
def _blaming(flag: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, DeviceError) as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _refuse_beside_replay(**settings: object) -> None:
    if given := [f"--{name}" for name, value in settings.items() if value is not None]:
        raise typer.BadParameter(
            f"it fixes the round's settings, so leave out {', '.join(given)}", param_hint="--replay"
        )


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


def _heading(campaign: Campaign) -> str:
    first = campaign.first
    limits = {"rounds": campaign.runs, "seconds": campaign.seconds, "tasks": campaign.tasks}
    length = " or ".join(f"{count:,.15g} {unit}" for unit, count in limits.items() if count)
    seeds = "from" if campaign.seeds_vary else "of"
    parts = [f"{length} {seeds} seed {first.seed}, on {first.workers} workers and {first.device}"]
    if campaign.processes > 1:
        parts.append(f"in {campaign.processes} processes")
    if first.mode is not Mode.THREADS:
        parts.append(f"in {first.mode} mode")
    if first.faults:
        parts.append(f"with faults: {', '.join(first.fault_names())}")
    return ", ".join(parts)
