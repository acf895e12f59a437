"""Other benchmarks' workloads on 1, 2, 4... workers, beside serial code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import runnext
from runnext_stress.bench.model import Benchmark, Case, Setup
from runnext_stress.bench.timing import Way

PREFIX = "scaling-"
WORKLOADS = (
    *("independent", "cholesky", "sin-chains", "expr-arithmetic", "expr-transcendental"),
    *("kernel-jacobi", "kernel-softmax", "dask-large-transpose-sum", "resnet"),
)


def contender_names(most: int) -> dict[int, str]:
    """By count of workers. As in every benchmark, "runnext" has all of them."""
    fewer = [2**power for power in range((most - 1).bit_length())]
    return {n: f"runnext, {n} worker{'s' * (n > 1)}" for n in fewer} | {most: "runnext"}


@contextmanager
def _scaling(build: Callable[[Setup], Any], setup: Setup) -> Iterator[Case]:
    with build(setup) as case, ExitStack() as stack:
        contenders: dict[str, Sequence[Way]] = {"serial": [case.serial]} if case.serial else {}
        for workers, who in contender_names(setup.workers).items():
            contenders[who] = [case.way_on(stack.enter_context(runnext.Executor(workers)))]
        yield replace(case, contenders=contenders)


def of(workload: Benchmark) -> Benchmark:
    """The workload's `Case` must have a `way_on`."""
    work = partial(_scaling, workload.work)
    return Benchmark(PREFIX + workload.name, work, workload.needs, warms_jit=workload.warms_jit)
