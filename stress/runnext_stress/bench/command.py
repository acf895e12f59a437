"""The command: its options, and running the selected benchmarks in turn."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from runnext_devices.device import DeviceError
from runnext_devices.registry import open_device
from runnext_stress.bench import catalogue, charts, machine, measuring, page, scaling, terminal
from runnext_stress.bench.model import Setup, is_installed
from runnext_stress.bench.report import Report, geometric_means
from runnext_stress.plotting import output_path, picture_path

EPILOG = (
    f"Benchmarks: {', '.join(catalogue.NAMES)}. With --device: {', '.join(catalogue.DEVICE_NAMES)}."
)


def _device_name(given: str) -> str:
    try:
        return open_device(given).name
    except DeviceError as error:
        raise typer.BadParameter(str(error)) from None


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Benchmarks, or prefixes like 'batch'.", show_default="all"),
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Threads of every contender.")] = 2,
    max_iters: Annotated[int, typer.Option(min=1, help="Timed runs of each contender.")] = 15,
    max_time: Annotated[float, typer.Option(min=0, help="Seconds of timing per benchmark.")] = 5,
    scale: Annotated[float, typer.Option(min=0.001, max=100, help="Multiplies the work.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    device: Annotated[
        str, typer.Option(callback=_device_name, help="'cpu', a card such as 'cuda:0', or 'sim:0'.")
    ] = "cpu",
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, callback=picture_path, help="Draw 'metg' or 'op-size'."),
    ] = None,
    markdown: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            writable=True,
            help="Run what this page shows, and rewrite its tables.",
        ),
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option(
            "--report",
            dir_okay=False,
            callback=output_path,
            help="Save the JSON after each benchmark.",
            show_default="beside the page",
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Run only what the report lacks.")
    ] = False,
    redraw: Annotated[
        bool, typer.Option("--redraw", help="Show the report, and run nothing.")
    ] = False,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Start no processes, and stop at the first error.")
    ] = False,
) -> None:
    """Time runnext beside serial code, threads, Dask and numexpr, or on a GPU beside CuPy.

    A ratio is that contender's median time over runnext's: above 1, runnext is faster.
    """
    setup = Setup(workers, scale, device, max_iters, max_time)
    here = machine.describe(setup)
    if markdown and not report_path:
        report_path = markdown.with_name(
            f"{markdown.stem}{'' if here['gil'] else '-free-threaded'}.json"
        )
    with _as_misuse():  # all before the run, which may be long
        if markdown and report_path and report_path.resolve() == markdown.resolve():
            raise ValueError("the report cannot be saved over the page")
        report = _first_report(here, report_path, resume=resume, redraw=redraw)
        selected = _selection(names or [], markdown, report)
        chart = _chart_of(selected) if plot else None
        if report_path and not redraw:
            report.save(report_path)

    console = Console(highlight=False, markup=False, stderr=as_json)
    for omission in [] if redraw else catalogue.omissions(selected):
        typer.echo(omission, err=True)
    console.print(terminal.machine_line(report.machine), end="\n\n")
    for name in selected:
        if name not in report.results and not redraw and catalogue.can_run(name):
            _run(name, setup, report, in_process=in_process)
            if report_path:
                report.save(report_path)
        if name in report.results and not name.startswith(scaling.PREFIX):
            console.print(terminal.result_table(report.results[name]))
    _summarize(report, console)

    if (
        plot
        and chart
        and (drawn := [report.results[x] for x in catalogue.select([chart]) if x in report.results])
    ):
        charts.CHARTS[chart](drawn, report.machine, plot)
    if markdown:
        page.write(markdown, report)
    if as_json:
        typer.echo(report.as_json())
    raise typer.Exit(1 if report.failures else 0)


@contextmanager
def _as_misuse() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise typer.BadParameter(str(error)) from None


def _first_report(here: dict[str, Any], path: Path | None, *, resume: bool, redraw: bool) -> Report:
    if not (resume or redraw):
        return Report(here)
    if path is None:
        raise ValueError("--resume and --redraw need --report or --markdown")
    report = Report.load(path)
    if not redraw:
        for name, now in here.items():
            if (then := report.machine.get(name)) != now:
                raise ValueError(
                    f"cannot resume: the report has {name} {then!r}, and this run {now!r}"
                )
    return report


def _selection(names: list[str], markdown: Path | None, report: Report) -> list[str]:
    device = report.machine["device"]
    if markdown is None:
        return catalogue.select(names, device)
    if device != "cpu":
        raise ValueError("--markdown shows no device benchmarks")
    if not is_installed("matplotlib"):
        raise ValueError("--markdown needs Matplotlib, which the 'plot' extra has")
    shown = page.benchmarks_on(markdown, has_gil=report.machine["gil"])
    return catalogue.select(names) if names else shown


def _chart_of(selected: list[str]) -> str:
    """With both, it is the first one's."""
    for name in selected:
        for chart in charts.CHARTS:
            if name in catalogue.select([chart]):
                return chart
    raise ValueError("only the benchmarks 'metg' and 'op-size' have a picture for --plot")


def _run(name: str, setup: Setup, report: Report, *, in_process: bool) -> None:
    measure = measuring.measure if in_process else measuring.measure_in_a_new_process
    started = time.perf_counter()
    try:
        result = measure(name, setup)
    except measuring.BenchmarkFailed as error:
        report.failures[name] = str(error)
    else:
        report.results[name] = result | {"elapsed": round(time.perf_counter() - started, 1)}
        if in_process:
            report.results[name]["in_process"] = True
        report.failures.pop(name, None)


def _summarize(report: Report, console: Console) -> None:
    results = list(report.results.values())
    if scaled := [result for result in results if result["name"].startswith(scaling.PREFIX)]:
        console.print(terminal.scaling_table(scaled, report.machine["workers"]))
    for mean in geometric_means(results):
        console.print(terminal.mean_table(mean))
    for name, error in report.failures.items():
        typer.echo(f"{name} failed: {error}", err=True)
