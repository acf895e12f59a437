"""The benchmarks of a device whose inputs are there already, and whose results stay there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import runnext
from runnext_stress.bench.gpu.peers import cupy_for, on_card, to_host
from runnext_stress.bench.model import Benchmark, Case, Setup
from runnext_stress.bench.timing import Way

# From the inputs to the results.
Program: TypeAlias = Callable[..., list[Any]]

_WARM_UPS = 3
_TOLERANCE = 1e-4  # of the largest value, since a card rounds and orders float32 sums its own way
_STENCIL_STEPS = 10
_OPS_PER_STEP = 9
_WIDTH = 8
_OPS_PER_CELL = 5


class _Work(NamedTuple):
    tasks: int
    shapes: list[tuple[int, ...]]  # of the inputs
    program: Callable[[Any], Program]  # given NumPy or CuPy
    fused: Callable[[Any], list[Program]] | None = None  # given CuPy
    is_captured: bool = False


def _terms(xp: Any) -> Callable[[Any, Any, Any], Any]:
    """Sixteen ops."""

    def terms(a: Any, b: Any, c: Any) -> Any:
        wave = xp.exp(-0.5 * a) * xp.sin(3.0 * b)
        return wave + xp.log(1.0 + a * c) + xp.sqrt(b * b + c) / (a + 1.5) - c

    return terms


def _long_inputs(setup: Setup) -> list[tuple[int, ...]]:
    return [(setup.scaled(1 << (26 if cupy_for(setup) else 20)),)] * 3


def _returning(fn: Callable[..., Any]) -> Program:
    return lambda *inputs: [fn(*inputs)]


def _summed(xp: Any, fn: Callable[..., Any]) -> Callable[[Any, Any, Any], Any]:
    """Given the method `.sum()`, `cupy.fuse` would write the terms to memory first."""

    def total(a: Any, b: Any, c: Any) -> Any:  # `cupy.fuse` names its kernel after this
        return xp.sum(fn(a, b, c))

    return total


def _expression(setup: Setup) -> _Work:
    def fused(cupy: Any) -> list[Program]:
        return [_returning(cupy.fuse(_terms(cupy)))]

    return _Work(1, _long_inputs(setup), lambda xp: _returning(_terms(xp)), fused)


def _reduction(setup: Setup) -> _Work:
    def fused(cupy: Any) -> list[Program]:
        """CuPy's own sum of the fused terms can beat the sum that it fuses."""
        whole = cupy.fuse(_summed(cupy, _terms(cupy)))
        return [_returning(whole), _returning(_summed(cupy, cupy.fuse(_terms(cupy))))]

    return _Work(1, _long_inputs(setup), lambda xp: _returning(_summed(xp, _terms(xp))), fused)


def _diffuse(xp: Any, u: Any) -> list[Any]:
    for _ in range(_STENCIL_STEPS):
        u = 0.2 * (u + xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1))
    return [u]


def _stencil(setup: Setup) -> _Work:
    side = max(4, round((4096 if cupy_for(setup) else 512) * setup.scale**0.5))
    return _Work(_STENCIL_STEPS, [(side, side)], lambda xp: partial(_diffuse, xp))


def _relax(xp: Any, steps: int, *cells: Any) -> list[Any]:
    """Rounding errors do not grow under this rule, and the result still depends on the input."""
    row = list(cells)
    for _ in range(steps):
        neighbours = zip(row[-1:] + row[:-1], row, row[1:] + row[:1], strict=True)
        row = [x + xp.sin(0.5 * (left + right) - x) for left, x, right in neighbours]
    return row


def _small_ops(setup: Setup) -> _Work:
    steps = setup.scaled(25)
    ops = steps * _WIDTH * _OPS_PER_CELL
    return _Work(ops, [(256,)] * _WIDTH, lambda xp: partial(_relax, xp, steps))


def _small_stencil(setup: Setup) -> _Work:
    """No step can share a kernel with the next."""
    turns = setup.scaled(10)

    def program(xp: Any, u: Any) -> list[Any]:
        for _ in range(turns):
            (u,) = _diffuse(xp, u)
        return [u]

    ops = turns * _STENCIL_STEPS * _OPS_PER_STEP
    return _Work(ops, [(32, 32)], lambda xp: partial(program, xp))


def _captured(make: Callable[[Setup], _Work], setup: Setup) -> _Work:
    return make(setup)._replace(is_captured=True)


def _on_tensors(program: Program, tensors: list[runnext.Tensor]) -> list[Any]:
    results = program(*tensors)
    for result in results:
        result.event.wait()
    return results


def _on_cupy(cupy: Any, program: Program, arrays: list[Any]) -> list[Any]:
    results = program(*arrays)
    cupy.cuda.get_current_stream().synchronize()
    return results


def _is_close(expected: Any, result: Any) -> bool:
    got = to_host(result)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(np.abs(got - expected).max() <= _TOLERANCE * np.abs(expected).max())


@contextmanager
def _resident(make: Callable[[Setup], _Work], setup: Setup) -> Iterator[Case]:
    cupy, work, rng = cupy_for(setup), make(setup), np.random.default_rng(0)
    inputs = [rng.random(shape, np.float32) for shape in work.shapes]
    ours = work.program(np)
    expected = ours(*inputs)
    peers = {"CuPy": [work.program(cupy)]} if cupy else {}
    if cupy and work.fused:
        peers["cupy.fuse"] = work.fused(cupy)

    def contenders_on(values: list[Any]) -> dict[str, Sequence[Way]]:
        tensors = [executor.tensor(x, device=setup.device) for x in values]
        arrays = [cupy.asarray(x, blocking=True) for x in values if cupy]
        theirs = {who: [partial(_on_cupy, cupy, x, arrays) for x in peers[who]] for who in peers}
        return {"runnext": [partial(_on_tensors, ours, tensors)], **theirs}

    def warm_up() -> None:
        """On other values, or a block that no kernel wrote could hold the answer from before."""
        for ways in contenders_on([1 - x for x in inputs]).values():
            for way in [*ways] * _WARM_UPS:
                way()

    def is_right(results: list[Any]) -> bool:
        return all(_is_close(*pair) for pair in zip(expected, results, strict=True))

    with runnext.Executor(setup.workers, devices=[setup.device]) as executor, on_card(setup):
        if work.is_captured:
            ours = executor.capture(
                ours, *[executor.tensor(x, device=setup.device) for x in inputs]
            )
        warm_up()
        fallbacks = ", ".join(executor.stats().cpu_fallbacks)
        note = fallbacks and f"with {fallbacks} on the CPU"
        yield Case(work.tasks, contenders_on(inputs), is_right, note=note)


BENCHMARKS = [
    Benchmark("device-expression", partial(_resident, _expression)),
    Benchmark("device-reduction", partial(_resident, _reduction)),
    Benchmark("device-stencil", partial(_resident, _stencil)),
    Benchmark("device-small-ops", partial(_resident, _small_ops)),
    Benchmark("device-replay-ops", partial(_resident, partial(_captured, _small_ops))),
    Benchmark("device-replay-stencil", partial(_resident, partial(_captured, _small_stencil))),
]
