"""The first call of a freshly decorated program, in a process where runnext is still cold."""

import subprocess
import sys
import time
from statistics import geometric_mean, median

import runnext
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import ArrayBenchmark, Reading, Setup, command_to_run
from runnext_stress.bench.parallel.sizes import PROGRAMS


def _speed_here(name: str, setup: Setup) -> float:
    """NumPy's time over that of decorating the program and calling it once."""
    fn, arguments = PROGRAMS[name].fn, PROGRAMS[name].arguments("mid", setup.scale)
    expected, numpy_times = fn(*arguments), []
    for _ in range(3):
        started = time.perf_counter()
        fn(*arguments)
        numpy_times.append(time.perf_counter() - started)
    decorate = runnext.parallel  # any import that this causes is not timed
    with runnext.Executor(setup.workers) as executor:
        started = time.perf_counter()
        got = decorate(fn, executor=executor)(*arguments)
        ours = time.perf_counter() - started
    if not agrees(expected, got):
        raise RuntimeError("runnext gave a wrong result")
    return median(numpy_times) / ours


def _speed_in_a_new_process(name: str, setup: Setup) -> float:
    command = command_to_run(__name__, name, str(setup.workers), str(setup.scale))
    return float(subprocess.check_output(command, text=True))


def _first_calls(setup: Setup) -> Reading:
    names = list(PROGRAMS)[: setup.scaled(len(PROGRAMS))]
    turns = [{name: _speed_in_a_new_process(name, setup) for name in names} for _ in setup.turns()]
    speeds = {name: median(turn[name] for turn in turns) for name in names}
    summary = {"geometric mean": geometric_mean(speeds.values()), "worst": min(speeds.values())}
    ratios = {name: {"NumPy": speed} for name, speed in speeds.items()}
    return Reading("times NumPy's speed, on a first call", speeds | summary, ratios)


BENCHMARKS = [ArrayBenchmark("parallel-first-call", _first_calls)]

if __name__ == "__main__":
    print(_speed_here(sys.argv[1], Setup(int(sys.argv[2]), float(sys.argv[3]))))
