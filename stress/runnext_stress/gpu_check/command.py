"""Running the steps in turn, and writing the report."""

import json
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from runnext_devices.cuda.discovery import survey
from runnext_stress.gpu_check import machine, steps

FORMAT_VERSION = 1


def gpu_check(
    path: Annotated[Path, typer.Option("--report", dir_okay=False)],
    pytest_arguments: Annotated[list[str] | None, typer.Argument()] = None,
    commit: str = "",
) -> None:
    """Check and time runnext on the first card. Run it from the root of a checkout."""
    if not survey().cards:
        typer.echo(f"cannot use {steps.DEVICE}: {survey().obstacle}", err=True)
        raise typer.Exit(1)
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "verdict": "unfinished",
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": commit or None,
        **machine.describe(),
        "steps": [],
    }
    try:
        _save(report, path)
    except OSError as error:
        raise typer.BadParameter(str(error), param_hint="--report") from None
    has_failed = False
    with TemporaryDirectory() as scratch:
        for step in steps.plan(pytest_arguments or [], Path(scratch)):
            typer.echo(f"== {step.name}")
            record = steps.run(step)
            has_failed |= step.is_required and record["verdict"] == "failed"
            report["steps"].append(record)
            _save(report, path)  # so that a run that is cut short keeps what it has
    report["verdict"] = "failed" if has_failed else "passed"
    _save(report, path)
    for record in report["steps"]:
        typer.echo(f"{record['name']:<20}{record['verdict']:<8}{record['seconds']:7.1f} s")
    typer.echo(f"The check {report['verdict']}. Its report is {path}.")
    raise typer.Exit(int(has_failed))


def _save(report: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=2) + "\n", "utf-8")
