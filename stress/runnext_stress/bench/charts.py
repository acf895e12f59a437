"""The pictures of `op-size` and `metg`."""

from collections.abc import Callable
from math import ceil, floor, log2
from pathlib import Path
from typing import Any

from runnext_stress.bench.measuring import Result
from runnext_stress.plotting import new_figure

# By contender. The markers tell the lines apart where the colours do not.
OP_SIZE_LINES: dict[str, dict[str, Any]] = {
    "runnext, captured": {"label": "captured graph", "color": "#0072b2", "marker": "s"},
    "runnext, parallel": {"label": "@parallel", "color": "#009e73", "marker": "o"},
    "runnext": {"label": "tensors", "color": "#d55e00", "marker": "^"},
    "numexpr": {"label": "numexpr", "color": "0.45", "marker": "x", "linestyle": ":"},
}


def speeds_by_op_size(results: list[Result]) -> dict[int, dict[str, float]]:
    """For each number of elements, each contender's speed as a multiple of NumPy's."""
    return {
        result["elements"]: {
            who: result["seconds"]["NumPy"]["median"] / result["seconds"][who]["median"]
            for who in OP_SIZE_LINES
            if who in result["seconds"]
        }
        for result in sorted(results, key=lambda result: result["elements"])
    }


def draw_op_size(results: list[Result], machine: dict[str, Any], path: Path) -> None:
    speeds, figure = speeds_by_op_size(results), new_figure(4.8)
    axes = figure.subplots()
    for who, style in OP_SIZE_LINES.items():
        if points := [(size, row[who]) for size, row in speeds.items() if who in row]:
            axes.loglog(*zip(*points, strict=True), markersize=5, linewidth=2, base=2, **style)
    every = [speed for row in speeds.values() for speed in row.values()]
    low, high = min(0.5, *every) / 1.3, max(2, *every) * 1.3
    axes.axhline(1, color="black", linewidth=1.2, label="NumPy", zorder=1)
    axes.axhspan(low, 1, color="0.93", zorder=0)
    axes.text(0.99, 0.03, "slower than NumPy", ha="right", color="0.35", transform=axes.transAxes)
    axes.set_xticks(list(speeds), list(map(_abbreviated, speeds)))
    speed_ticks = [2.0**power for power in range(ceil(log2(low)), floor(log2(high)) + 1)]
    axes.set_yticks(speed_ticks, [f"{y:g}" if y >= 1 else f"1/{1 / y:g}" for y in speed_ticks])
    axes.set(xlabel="elements per op", ylabel="speed relative to NumPy", ylim=(low, high))
    axes.set_title("A graph of sin(a + b + c) on float64", loc="left")
    axes.set_title(f"{machine['workers']} workers, {machine['cpu']}", loc="right", size="small")
    axes.grid(color="0.85", linewidth=0.6)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path)


def draw_metg(results: list[Result], machine: dict[str, Any], path: Path) -> None:
    (result,), figure = results, new_figure(4.5)
    axes = figure.subplots()
    for who, curve in result["curves"].items():
        size = result["values"].get(who)
        label = who if size is None else f"{who}: {size:,.0f} µs"
        axes.semilogx(*zip(*curve, strict=True), marker="o", markersize=4, label=label)
    axes.axhline(0.5, color="0.6", linestyle="--", linewidth=1)
    axes.set(
        xlabel="µs a task: wall time x workers / tasks", ylabel="share of peak", ylim=(0, 1.03)
    )
    axes.set_title(f"{machine['workers']} workers, {machine['cpu']}", loc="right", size="small")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(title="METG(50%)", loc="lower right")
    figure.savefig(path)


def _abbreviated(count: int) -> str:
    for suffix, unit in (("M", 2**20), ("K", 2**10)):
        if count % unit == 0:
            return f"{count // unit}{suffix}"
    return f"{count:,}"


# By the word that selects the chart's benchmarks.
CHARTS: dict[str, Callable[[list[Result], dict[str, Any], Path], None]] = {
    "op-size": draw_op_size,
    "metg": draw_metg,
}
