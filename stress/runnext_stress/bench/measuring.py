"""Running one benchmark, here or in a process of its own.

A benchmark leaves its process changed: the heap has grown, malloc has new thresholds, the JIT and
the caches are warm, peers have started threads, and their modules lengthen every full garbage
collection. Much of that cannot be undone, so only a new process makes a result independent of what
ran before it.
"""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, TypeAlias

from threadpoolctl import threadpool_limits

from runnext_stress.bench.catalogue import BENCHMARKS
from runnext_stress.bench.model import Reading, Setup, command_to_run
from runnext_stress.bench.timing import compare, warm_up

Result: TypeAlias = dict[str, Any]  # as it stands in the JSON report


class BenchmarkFailed(Exception):
    """Its process gave no result. The text is the last line of its errors."""


def measure(name: str, setup: Setup) -> Result:
    benchmark = BENCHMARKS[name]
    with nullcontext() if benchmark.keeps_blas_threads else threadpool_limits(1):
        outcome = benchmark.work(setup)
        if isinstance(outcome, Reading):
            return {"name": name, **_given(**outcome._asdict())}
        with outcome as case:
            if benchmark.warms_jit:
                for who in case.entrants:
                    warm_up(case.contenders[who][0], case.prepare)
            timings = compare(
                case.contenders, case.check, setup.max_iters, setup.max_time, prepare=case.prepare
            )
    ours = timings["runnext"].median
    return {
        "name": name,
        "tasks": case.tasks,
        "task": case.task,
        "seconds": {who: {**asdict(t), "ratio": t.median / ours} for who, t in timings.items()},
        "entrants": list(case.entrants),
        **_given(note=case.note or None, elements=case.elements),
    }


def measure_in_a_new_process(name: str, setup: Setup) -> Result:
    command = command_to_run(__name__, name, json.dumps(asdict(setup)))
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    sys.stderr.write(child.stderr)
    if child.returncode < 0:
        raise BenchmarkFailed(f"its process was ended by signal {-child.returncode}")
    if child.returncode or not child.stdout:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise BenchmarkFailed(last_line or f"its process exited with {child.returncode}")
    result: Result = json.loads(child.stdout)
    return result


def _given(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # a peer may print, also from C and as the process exits
        json.dump(measure(sys.argv[1], Setup(**json.loads(sys.argv[2]))), answer)
