"""The command line. Exits with 0 for a pass, 1 for a failure, 2 for misuse and 130 after Ctrl-C."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from runnext_devices.device import DeviceError
from runnext_devices.registry import open_device
from runnext_stress import inventory
from runnext_stress.bench import means, metg, scaling
from runnext_stress.bench import run as benchmarks
from runnext_stress.bench.model import Setup
from runnext_stress.plotting import picture_path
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


def _device_name(given: str) -> str:
    try:
        return open_device(given).name
    except DeviceError as error:
        raise typer.BadParameter(str(error)) from None


DeviceOption = Annotated[
    str, typer.Option(callback=_device_name, help="'cpu', a card such as 'cuda:0', or 'sim:0'.")
]


@app.command()
def devices() -> None:
    """List the devices of this machine, or why there is no GPU."""
    for name, description in inventory.rows():
        typer.echo(f"{name:<8}{description}")


app.command(cls=StressCommand)(stress)
app.command()(race)
app.command()(profile)


@app.command(
    epilog=f"Benchmarks: {', '.join(benchmarks.NAMES)}. "
    f"With --device: {', '.join(benchmarks.DEVICE_NAMES)}."
)
def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Benchmarks, or prefixes like 'batch'.", show_default="all"),
    ] = None,
    workers: Annotated[int, typer.Option(min=1)] = 2,
    max_iters: Annotated[int, typer.Option(min=1, help="Timed runs of each contender.")] = 15,
    max_time: Annotated[float, typer.Option(min=0, help="Seconds of timing per benchmark.")] = 5,
    scale: Annotated[float, typer.Option(min=0.001, max=100, help="Multiplies the work.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    device: DeviceOption = "cpu",
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, callback=picture_path, help="Draw the curves of 'metg'."),
    ] = None,
) -> None:
    """Time runnext beside serial code, threads, Dask and numexpr, or on a GPU beside CuPy.

    A ratio is that contender's median time over runnext's: above 1, runnext is faster.
    """
    try:
        selected = benchmarks.select(names or [], device)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if plot is not None and "metg" not in selected:
        raise typer.BadParameter("only the benchmark 'metg' has a picture", param_hint="--plot")
    for omission in benchmarks.omissions(selected):
        typer.echo(omission, err=True)
    setup = Setup(workers, scale, device)
    environment = benchmarks.environment(setup)
    console = Console(highlight=False, stderr=as_json)
    console.print(", ".join(f"{name} {value}" for name, value in environment.items()), end="\n\n")
    results = []
    for name in benchmarks.runnable(selected):
        results.append(benchmarks.measure(name, setup, max_iters, max_time))
        if name not in scaling.SCALING_CASES:
            console.print(benchmarks.as_table(results[-1]))
        if plot is not None and name == "metg":
            metg.draw(results[-1], plot)
    if scaled := [result for result in results if result["name"] in scaling.SCALING_CASES]:
        console.print(scaling.as_table(scaled, workers))
    geometric_means = means.geometric_means(results)
    for mean in geometric_means:
        console.print(means.as_table(mean))
    if as_json:
        report = {"version": benchmarks.FORMAT_VERSION, **environment, "results": results}
        typer.echo(json.dumps({**report, "geometric_means": geometric_means}, indent=2))
