"""The geometric means of the ratios in a group of benchmarks."""

from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Table

from runnext_stress.bench.dask_cases import EMPTY_CASES, LARGE_CHUNK_CASES, SMALL_CHUNK_CASES
from runnext_stress.bench.expression_cases import ARITHMETIC_CASES, LONG_EXPRESSION_NAMES
from runnext_stress.bench.kernel_cases import AXIS_CASES, KERNEL_CASES
from runnext_stress.bench.plain.cases import PARALLEL_GROUPS

_GROUPS = {
    "expressions of 8 or more ops": LONG_EXPRESSION_NAMES,
    "long arithmetic expressions": tuple(ARITHMETIC_CASES),
    "kernels": tuple(KERNEL_CASES),
    "ops along an axis": tuple(AXIS_CASES),
    **PARALLEL_GROUPS,
    "Dask graphs of empty tasks": tuple(EMPTY_CASES),
    "Dask jobs with small chunks": tuple(SMALL_CHUNK_CASES),
    "Dask jobs with large chunks": tuple(LARGE_CHUNK_CASES),
}


def geometric_means(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each group of which at least two benchmarks ran. A peer's is over those that it ran."""
    means = []
    for group, names in _GROUPS.items():
        ran = {result["name"]: result["seconds"] for result in results if result["name"] in names}
        if len(ran) < 2:
            continue
        peers = dict.fromkeys(who for s in ran.values() for who in s if who != "runnext")
        each = {who: [s[who]["ratio"] for s in ran.values() if who in s] for who in peers}
        ratios = {who: geometric_mean(values) for who, values in each.items()}
        counts = {who: len(values) for who, values in each.items()}
        means.append({"group": group, "names": list(ran), "ratios": ratios, "counts": counts})
    return means


def as_table(mean: dict[str, Any]) -> Table:
    group = mean["group"]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(f"{len(mean['names'])} of {len(_GROUPS[group])} {group}", min_width=19)
    table.add_column("geometric mean", justify="right")
    for who, ratio in mean["ratios"].items():
        count = mean["counts"][who]
        table.add_row(who if count == len(mean["names"]) else f"{who}, on {count}", f"{ratio:.2f}x")
    return table
