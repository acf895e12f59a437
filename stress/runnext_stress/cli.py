"""The command line. Exits with 0 for a pass, 1 for a failure, 2 for misuse and 130 after Ctrl-C."""

from importlib.metadata import version
from typing import Annotated

import typer

from runnext_stress import inventory
from runnext_stress.bench.command import EPILOG as BENCH_EPILOG
from runnext_stress.bench.command import bench
from runnext_stress.profile.command import profile
from runnext_stress.race.command import race
from runnext_stress.stress.command import StressCommand, stress

app = typer.Typer(
    help="Test and measure the runnext scheduler.", no_args_is_help=True, add_completion=False
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"runnext {version('runnext')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    pass


@app.command()
def devices() -> None:
    """List the devices of this machine, or why there is no GPU."""
    for name, description in inventory.rows():
        typer.echo(f"{name:<8}{description}")


app.command(cls=StressCommand)(stress)
app.command()(race)
app.command()(profile)
app.command(epilog=BENCH_EPILOG)(bench)
