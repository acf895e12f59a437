"""The first call of a freshly decorated kernel, in a process where nothing of runnext's is warm."""

import subprocess
import sys
import time
from statistics import median

import runnext
from runnext_stress.bench.agreement import agrees
from runnext_stress.bench.model import Reading, Setup
from runnext_stress.bench.plain.catalogue import KERNELS


def _speed_here(name: str, size: str, setup: Setup) -> float:
    fn, arguments = KERNELS[name].fn, KERNELS[name].arguments(size, setup.scale)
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


def speed(name: str, size: str, setup: Setup) -> float:
    """NumPy's time over that of decorating the kernel and calling it once."""
    command = [sys.executable, "-m", __name__, name, size, str(setup.workers), str(setup.scale)]
    return float(subprocess.check_output(command, text=True))


def first_calls(setup: Setup) -> Reading:
    names, processes = list(KERNELS)[: setup.scaled(len(KERNELS))], range(setup.scaled(3))
    speeds = {name: median(speed(name, "mid", setup) for _ in processes) for name in names}
    return Reading("times NumPy's speed, on a first call", speeds | {"worst": min(speeds.values())})


if __name__ == "__main__":
    print(_speed_here(sys.argv[1], sys.argv[2], Setup(int(sys.argv[3]), float(sys.argv[4]))))
