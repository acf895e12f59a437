"""Random NumPy programs with views and in-place writes, run on arrays and on tensors.

All values are square int64 matrices, so any step can follow any other and every
result is exact. A step that ran out of order therefore always shows.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt
from typing import Any

import numpy as np

import runnext

# Under 256 KiB, above which NumPy may reuse a temporary and so change a result's memory order.
_SIDES = (3, 40, 180)
_SOURCES = 4


def _add_in_place(a: Any, b: Any, k: int) -> Any:
    a += b
    return a


def _set_row(a: Any, b: Any, k: int) -> Any:
    a[k : k + 1] = b[:, k]  # in one dimension, NumPy can overwrite what it has yet to read
    return a


def _set_element(a: Any, b: Any, k: int) -> Any:
    a[k, -1] = b[0, k]
    return a


def _shift(a: Any, b: Any, k: int) -> Any:
    a[1:, ::2] -= a[:-1, ::2]
    return a


def _write_through_reshape(a: Any, b: Any, k: int) -> Any:
    """Changes `a` only where NumPy's reshape gives a view. Else no result depends on the write."""
    flat = a.reshape(-1)
    flat[k::5] = k
    return a, flat


def _opaque_write(a: Any, b: Any, k: int) -> Any:
    np.fill_diagonal(a, k)
    return a


def _float_product(a: Any, b: Any, k: int) -> Any:
    return ((a % 7).astype(float) @ (b % 5).astype(float)).astype(np.int64)


STEPS: tuple[Callable[[Any, Any, int], Any], ...] = (
    lambda a, b, k: a * 3 + b,
    lambda a, b, k: np.maximum(a, b) ^ (a >> 3),
    lambda a, b, k: np.divmod(a, k + 2)[k % 2] - b,
    lambda a, b, k: np.floor(100 * np.sin(a % 97)).astype(np.int64) + b,
    lambda a, b, k: a - b.sum(axis=k % 2, keepdims=True),
    lambda a, b, k: a + b.max() + a.argmin(axis=0),
    lambda a, b, k: a.T,
    lambda a, b, k: a[::-1],
    lambda a, b, k: np.concatenate([a[:k], b[k:]]),
    lambda a, b, k: np.stack([a, b], axis=-1)[..., k % 2],
    lambda a, b, k: np.multiply(a, 5, out=b),
    lambda a, b, k: np.roll(a, k, axis=0) + b,
    _float_product,
    _add_in_place,
    _set_row,
    _set_element,
    _shift,
    _write_through_reshape,
    _opaque_write,
)


@dataclass(frozen=True)
class Program:
    side: int
    seed: int
    # The function, or None for a trip through a task; two operands; and a small number.
    steps: tuple[tuple[Callable[[Any, Any, int], Any] | None, int, int, int], ...]


def generate(rng: random.Random, length: int) -> Program:
    side = rng.choice(_SIDES)
    steps = []
    for count in range(_SOURCES, _SOURCES + length):
        operands = (rng.randrange(max(0, count - 10), count) for _ in range(2))
        steps.append(
            (rng.choice((*STEPS, None)), next(operands), next(operands), rng.randrange(side))
        )
    return Program(side, rng.getrandbits(32), tuple(steps))


def check(
    executor: runnext.Executor, program: Program, device: runnext.Device, overfill: bool = False
) -> list[str]:
    """Run the program both ways, and return a line for each value that differs.

    Once the device has failed, a step or a read may raise `DeviceError`; no value may be wrong.
    With `overfill`, an op that the device has no room for follows, and must fail alone.
    """
    sources = _sources(program)
    spec = runnext.TensorSpec(sources[0].shape, np.int64)

    def through_task(a: Any, k: int) -> Any:
        future = executor.options(device=a.device).submit(_task, a, k)
        future.add_done_callback(runnext.Future.exception)  # or a fault is logged as unread
        return executor.tensor(future, spec=spec if k % 2 else None)

    def move(tensor: Any, index: int) -> Any:
        place = (device, device, "cpu", *[tensor.device] * 4)[index % 7]
        return tensor if device._is_retired else tensor.to(place)

    tensors = [executor.tensor(x, copy=bool(index % 2)) for index, x in enumerate(sources)]
    problems, by_products = [], list[Any]()
    try:
        _evaluate(program, len(program.steps), tensors, by_products, through_task, move)
        if overfill:
            problems += _overfill(executor, device)
    except runnext.DeviceError:
        if not device._is_retired:
            raise
    # A step that raised may have made its write first.
    steps_issued = len(tensors) - _SOURCES
    lengths = {steps_issued, min(steps_issued + 1, len(program.steps))}
    allowed = [_by_numpy(program, length) for length in lengths]
    for index, tensor in enumerate(tensors):
        try:
            actual = tensor.numpy()
        except runnext.DeviceError as error:
            if not device._is_retired:
                problems.append(f"tensor {index} raised {error!r}")
            continue
        if not any(np.array_equal(actual, arrays[index]) for arrays in allowed):
            problems.append(f"tensor {index} differs from NumPy")
    for tensor in by_products:  # a fault that met only these would be logged as unread
        try:
            tensor.numpy()
        except runnext.DeviceError:
            if not device._is_retired:
                raise
    return problems


def _overfill(executor: runnext.Executor, device: runnext.Device) -> list[str]:
    row: Any = executor.tensor(np.zeros(isqrt(int(device._capacity()) // 8) + 1), device=device)
    try:
        (row + row[:, None]).numpy()
    except MemoryError:
        return []
    return [] if device._is_retired else ["an op larger than the device's memory did not fail"]


def _sources(program: Program) -> list[Any]:
    shape = (_SOURCES, program.side, program.side)
    return list(np.random.default_rng(program.seed).integers(-999, 999, shape))


def _task(a: Any, k: int) -> Any:
    return np.add(a, k).copy("C")


def _by_numpy(program: Program, length: int) -> list[Any]:
    arrays = _sources(program)
    _evaluate(program, length, arrays, [], _task, lambda array, index: array)
    return arrays


def _evaluate(
    program: Program,
    length: int,
    values: list[Any],
    by_products: list[Any],
    through_task: Callable[[Any, int], Any],
    move: Callable[[Any, int], Any],
) -> None:
    """Append the results of the first `length` steps to `values`. A tuple's first is the result."""
    for step, first, second, k in program.steps[:length]:
        a, b = move(values[first], len(values)), values[second]
        made = through_task(a, k) if step is None else step(a, b, k)
        result, *rest = made if isinstance(made, tuple) else (made,)
        values.append(result)
        by_products += rest
