"""Other benchmarks' workloads on 1, 2, 4... workers, beside serial code."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from rich import box
from rich.table import Table

import runnext
from runnext_stress.bench.cases import CASES
from runnext_stress.bench.dask_cases import DASK_CASES
from runnext_stress.bench.expression_cases import EXPRESSION_CASES
from runnext_stress.bench.kernel_cases import KERNEL_CASES
from runnext_stress.bench.model import Builder, Case, Setup
from runnext_stress.bench.network_cases import NETWORK_CASES
from runnext_stress.bench.timing import Way

_BUILDERS = CASES | EXPRESSION_CASES | KERNEL_CASES | DASK_CASES | NETWORK_CASES
_WORKLOADS = (
    *("independent", "cholesky", "sin-chains", "expr-arithmetic", "expr-transcendental"),
    *("kernel-jacobi", "kernel-softmax", "dask-large-transpose-sum", "resnet"),
)


def _contenders(most: int) -> dict[int, str]:
    """By count of workers. As in every benchmark, "runnext" has all of them."""
    fewer = [2**power for power in range((most - 1).bit_length())]
    return {n: f"runnext, {n} worker{'s' * (n > 1)}" for n in fewer} | {most: "runnext"}


@contextmanager
def _scaling(build: Builder, setup: Setup) -> Iterator[Case]:
    with build(setup) as case, ExitStack() as stack:
        assert case.way_on is not None
        contenders: dict[str, Sequence[Way]] = {"serial": [case.serial]} if case.serial else {}
        for workers, who in _contenders(setup.workers).items():
            contenders[who] = [case.way_on(stack.enter_context(runnext.Executor(workers)))]
        yield replace(case, contenders=contenders)


SCALING_CASES: dict[str, Builder] = {
    f"scaling-{name}": partial(_scaling, _BUILDERS[name]) for name in _WORKLOADS
}


def as_table(results: list[dict[str, Any]], workers: int) -> Table:
    (_, single), *others = _contenders(workers).items()
    table = Table(box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False, collapse_padding=True)
    table.title = "Median ms, then the speed-up over one worker"
    table.add_column("scaling", no_wrap=True)
    for heading in ("runs", "serial", "1 worker", *(str(count) for count, _ in others)):
        table.add_column(heading, justify="right")
    for result in results:
        ms = {who: timing["median"] * 1e3 for who, timing in result["seconds"].items()}
        table.add_row(
            result["name"].removeprefix("scaling-"),
            str(result["seconds"]["runnext"]["iterations"]),
            *(f"{ms[who]:,.1f}" if who in ms else "" for who in ("serial", single)),
            *(f"{ms[single] / ms[who]:.2f}x" for _, who in others),
        )
    return table
