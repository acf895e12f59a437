"""Each program at each size: decorated, as it is, and under Numba."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import runnext
from runnext_stress.bench import numba_peer
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import ArrayBenchmark, Case, Setup
from runnext_stress.bench.parallel.sizes import ARRAY_PROGRAMS, PROGRAMS, SIZES
from runnext_stress.bench.timing import Way


@contextmanager
def _case(name: str, size: str, setup: Setup) -> Iterator[Case]:
    fn, arguments = PROGRAMS[name].fn, PROGRAMS[name].arguments(size, setup.scale)
    expected = fn(*arguments)
    note = ""
    with runnext.Executor(setup.workers) as executor, ExitStack() as stack:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(runnext.parallel(fn, executor=executor), *arguments)],
            "NumPy": [partial(fn, *arguments)],
        }
        if numba_peer.is_wanted():
            stack.enter_context(numba_peer.threads(setup.workers))
            outcome = numba_peer.attempt(fn, arguments, expected)
            if isinstance(outcome, str):
                note = outcome
            else:
                contenders["Numba"] = [outcome]
        yield Case(arguments[-1], contenders, partial(agrees, expected), task="step", note=note)


BENCHMARKS = [
    ArrayBenchmark(
        f"parallel-{size}-{name}",
        partial(_case, name, size),
        peers=("numba",),
        group=f"{size}-size array kernels" if name in ARRAY_PROGRAMS else "",
    )
    for size in SIZES
    for name in PROGRAMS
]
