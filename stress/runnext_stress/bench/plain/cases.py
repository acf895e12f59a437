"""Each kernel at each size: decorated, as it is, and under Numba."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import runnext
from runnext_stress.bench.agreement import agrees
from runnext_stress.bench.model import Builder, Case, Setup
from runnext_stress.bench.plain import numba_peer
from runnext_stress.bench.plain.catalogue import ARRAY_KERNELS, KERNELS, SIZES
from runnext_stress.bench.timing import Way


@contextmanager
def _case(name: str, size: str, setup: Setup) -> Iterator[Case]:
    fn, arguments = KERNELS[name].fn, KERNELS[name].arguments(size, setup.scale)
    expected = fn(*arguments)
    notes = ["a task is a step"] + ["bound by a loop or BLAS"] * (name not in ARRAY_KERNELS)
    with runnext.Executor(setup.workers) as executor, ExitStack() as stack:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(runnext.parallel(fn, executor=executor), *arguments)],
            "NumPy": [partial(fn, *arguments)],
        }
        if numba_peer.is_wanted():
            stack.enter_context(numba_peer.threads(setup.workers))
            outcome = numba_peer.attempt(fn, arguments, expected)
            if isinstance(outcome, str):
                notes.append(outcome)
            else:
                contenders["Numba"] = [outcome]
        yield Case(arguments[-1], contenders, partial(agrees, expected), note=", ".join(notes))


PARALLEL_CASES: dict[str, Builder] = {
    f"parallel-{size}-{name}": partial(_case, name, size) for size in SIZES for name in KERNELS
}
PARALLEL_GROUPS = {
    f"{size}-size array kernels": tuple(f"parallel-{size}-{name}" for name in ARRAY_KERNELS)
    for size in SIZES
}
