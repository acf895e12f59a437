"""Random NumPy loops on matrices that are large enough to fuse, and to have several tiles.

Every matrix holds whole numbers below 256, so even a sum of floats is exact in any order.
A step replaces one of a few variables, so that most values are temporaries, as in real code.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import runnext

Step: TypeAlias = Callable[[Any, Any, int], Any]

_SIDES = (67, 150, 259, 401)
_DTYPES = ("float64", "float64", "float32", "int64", "int32")
_VARIABLES = 4
_TURNS = 3  # the later ones meet cached programs and hot kernels


def _wrapped(x: Any) -> Any:
    return x - np.floor(x / 256) * 256 if x.dtype.kind == "f" else x & 255


def _stencil(a: Any, b: Any, k: int) -> Any:
    a[1:-1, 1:-1] = _wrapped(b[:-2, 1:-1] + b[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
    return a


def _shift(a: Any, b: Any, k: int) -> Any:
    a[1:, ::2] = a[:-1, ::2]
    return a


def _update(a: Any, b: Any, k: int) -> Any:
    a[k:] -= b[:-k]
    np.abs(a, out=a)
    return a


def _set_edges(a: Any, b: Any, k: int) -> Any:
    a[k] = b.min(axis=1)
    a[:, -k] = k % 256
    return a


def _start_early(a: Any, b: Any, k: int) -> Any:
    """Later steps then meet work that is running."""
    result = _wrapped(a * b + k)
    getattr(result, "event", None)
    return result


STEPS: tuple[Step, ...] = (
    lambda a, b, k: _wrapped((a + 3 * b) * (a - k) + b),
    lambda a, b, k: np.where(a > b, a - b, np.minimum(b, 255 - a)),
    lambda a, b, k: _wrapped(np.sqrt(a * b).astype(np.int16) + a),
    lambda a, b, k: _wrapped(a + b.sum(axis=k % 2, keepdims=True)).astype(a.dtype),
    lambda a, b, k: _wrapped(a + (a * b).sum(dtype=np.int64) % 251).astype(a.dtype),
    lambda a, b, k: _wrapped(a + (a - b).max(axis=0) + (a + b).argmin(axis=1)).astype(a.dtype),
    lambda a, b, k: _wrapped(np.roll(a, k, 0) + np.roll(b, -1, 1) + a),
    lambda a, b, k: np.pad(np.abs(np.diff(a, axis=0)), ((k % 2, 1 - k % 2), (0, 0))),
    lambda a, b, k: _wrapped(a[:, :8] @ b[:8] + a),
    lambda a, b, k: _wrapped(np.sort(a, k % 2) + b),
    lambda a, b, k: a.T,
    lambda a, b, k: a[::-1],
    _stencil,
    _shift,
    _update,
    _set_edges,
    _start_early,
)


@dataclass(frozen=True)
class Program:
    side: int
    dtype: str
    seed: int
    # The function; the variables of its two operands and of its result; and a small number.
    steps: tuple[tuple[Step, int, int, int, int], ...]


def generate(rng: random.Random, length: int) -> Program:
    side, dtype, steps = rng.choice(_SIDES), rng.choice(_DTYPES), []
    for _ in range(length):
        first, second, other = (rng.randrange(_VARIABLES) for _ in range(3))
        target = rng.choice((first, first, other))
        steps.append((rng.choice(STEPS), first, second, target, rng.randrange(1, side)))
    return Program(side, dtype, rng.getrandbits(32), tuple(steps))


def check(executor: runnext.Executor, program: Program) -> list[str]:
    """Run the program both ways, and return a line for each variable that differs after a turn."""
    arrays = _sources(program)
    tensors = [executor.tensor(x, copy=bool(i % 2)) for i, x in enumerate(_sources(program))]
    for turn in range(_TURNS):
        for values in (tensors, arrays):
            for step, first, second, target, k in program.steps:
                values[target] = step(values[first], values[second], k)
        problems = [
            f"variable {index} of a fused graph differs from NumPy after turn {turn}"
            for index, (tensor, array) in enumerate(zip(tensors, arrays, strict=True))
            if tensor.dtype != array.dtype or not np.array_equal(tensor.numpy(), array)
        ]
        if problems:
            return problems
    return []


def _sources(program: Program) -> list[Any]:
    rng, shape = np.random.default_rng(program.seed), (program.side, program.side)
    return [rng.integers(0, 256, shape).astype(program.dtype) for _ in range(_VARIABLES)]
