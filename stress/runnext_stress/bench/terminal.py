"""Results as tables for the terminal."""

from typing import Any

from rich import box
from rich.table import Table

from runnext_stress.bench import scaling
from runnext_stress.bench.measuring import Result
from runnext_stress.bench.report import members

_STATISTICS = ("best", "median", "trimmed_mean", "worst")


def machine_line(machine: dict[str, Any]) -> str:
    facts = {name: value for name, value in machine.items() if name != "peers"} | machine["peers"]
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def result_table(result: Result) -> Table:
    table = _new_table()
    table.add_column(result["name"], min_width=19)
    if "values" in result:
        table.add_column(result["unit"], justify="right")
        for who, value in result["values"].items():
            table.add_row(who, f"{value:,.2f}")
        return table
    runs, tasks = result["seconds"]["runnext"]["iterations"], result["tasks"]
    note = f", {result['note']}" if "note" in result else ""
    table.title = f"{tasks:,} {result['task']}{'s' * (tasks != 1)}, {runs} timed runs, in ms{note}"
    for heading in ("best", "median", "trimmed", "worst", "µs each", "ratio"):
        table.add_column(heading, justify="right", min_width=7)
    for who, timing in result["seconds"].items():
        times = [f"{timing[statistic] * 1e3:,.2f}" for statistic in _STATISTICS]
        each = timing["median"] / tasks * 1e6
        table.add_row(who, *times, f"{each:,.2f}", f"{timing['ratio']:.2f}x")
    return table


def scaling_table(results: list[Result], workers: int) -> Table:
    (_, single), *others = scaling.contender_names(workers).items()
    table = _new_table()
    table.title = "Median ms, then the speed-up over one worker"
    table.add_column("scaling", no_wrap=True)
    for heading in ("runs", "serial", "1 worker", *(str(count) for count, _ in others)):
        table.add_column(heading, justify="right")
    for result in results:
        ms = {who: timing["median"] * 1e3 for who, timing in result["seconds"].items()}
        table.add_row(
            result["name"].removeprefix(scaling.PREFIX),
            str(result["seconds"]["runnext"]["iterations"]),
            *(f"{ms[who]:,.1f}" if who in ms else "" for who in ("serial", single)),
            *(f"{ms[single] / ms[who]:.2f}x" for _, who in others),
        )
    return table


def mean_table(mean: dict[str, Any]) -> Table:
    group, table = mean["group"], _new_table()
    table.add_column(f"{len(mean['names'])} of {len(members(group))} {group}", min_width=19)
    table.add_column("geometric mean", justify="right")
    for who, ratio in mean["ratios"].items():
        count = mean["counts"][who]
        table.add_row(who if count == len(mean["names"]) else f"{who}, on {count}", f"{ratio:.2f}x")
    return table


def _new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False, collapse_padding=True)
