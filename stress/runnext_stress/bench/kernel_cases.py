"""The benchmarks of unchanged NumPy functions, with `parallel` and without."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import runnext
from runnext.decorator import DEFAULT_MIN_SIZE
from runnext_stress.bench import kernels, loops
from runnext_stress.bench.agreement import agrees
from runnext_stress.bench.model import Builder, Case, Setup
from runnext_stress.bench.timing import Way
from runnext_stress.bench.wrapping import in_parallel


class _Data:
    """Random inputs whose first axis follows the scale."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._rng = setup, np.random.default_rng(0)

    def uniform(self, rows: int, *rest: int, low: float = 0, high: float = 1) -> Any:
        return self._rng.uniform(low, high, self._shape(rows, *rest))

    def normal(self, rows: int, *rest: int, dtype: Any = np.float64) -> Any:
        return self._rng.standard_normal(self._shape(rows, *rest), dtype)

    def unscaled(self, *shape: int, dtype: Any = np.float64) -> Any:
        return self._rng.standard_normal(shape, dtype)

    def paired(self, rows: int, columns: int) -> Any:
        """For work that grows with the square of the rows."""
        return self.unscaled(round(rows * self._setup.scale**0.5), columns)

    def _shape(self, rows: int, *rest: int) -> tuple[int, ...]:
        return (max(3, self._setup.scaled(rows)), *rest)  # a stencil needs an interior


class _Kernel(NamedTuple):
    fn: Callable[..., Any]
    inputs: Callable[[_Data], list[Any]]
    is_in_place: bool = False
    min_size: int = DEFAULT_MIN_SIZE


def _options(data: _Data) -> list[Any]:
    ranges = [(50, 150), (50, 150), (0.1, 5)]
    return [data.uniform(3_000_000, low=low, high=high) for low, high in ranges]


def _journeys(data: _Data) -> list[Any]:
    return [data.uniform(2_000_000, low=-limit, high=limit) for limit in (90, 180, 90, 180)]


def _activations(data: _Data) -> list[Any]:
    return [data.normal(32_000, 1024, dtype=np.float32)]


def _layer(data: _Data) -> list[Any]:
    return _activations(data) + [data.unscaled(1024, dtype=np.float32) for _ in range(2)]


def _optimiser_state(data: _Data) -> list[Any]:
    weights, grad, m, v = (data.normal(16_000_000, dtype=np.float32) for _ in range(4))
    return [0.02 * weights, grad, m, np.abs(v) + 0.1]


def _predictions(data: _Data) -> list[Any]:
    return [data.normal(8_000_000), data.uniform(8_000_000).round()]


_KERNELS = {
    "black-scholes": _Kernel(kernels.black_scholes, _options),
    "haversine": _Kernel(kernels.haversine, _journeys),
    "softmax": _Kernel(kernels.softmax, _activations),
    "layer-norm": _Kernel(kernels.layer_norm, _layer),
    "gelu": _Kernel(kernels.gelu, _activations),
    "jacobi": _Kernel(kernels.jacobi, lambda data: [data.uniform(2000, 2000) for _ in range(2)]),
    "heat": _Kernel(kernels.heat, lambda data: [data.uniform(2000, 2000)], is_in_place=True),
    # The input is small, and only broadcasting makes the work large.
    "pairwise": _Kernel(
        kernels.pairwise_distances, lambda data: [data.paired(2500, 3)], min_size=1000
    ),
    "k-means": _Kernel(
        kernels.nearest_centres, lambda data: [data.normal(100_000, 16), data.unscaled(16, 16)]
    ),
    "standardise": _Kernel(kernels.standardise, lambda data: [data.normal(250_000, 64)]),
    "adam": _Kernel(kernels.adam, _optimiser_state, is_in_place=True),
    "logistic-loss": _Kernel(kernels.logistic_loss, _predictions),
}
_LOOPS = {
    "unit-rows": _Kernel(loops.unit_rows, lambda data: [data.normal(20_000, 128)]),
    "moving-average": _Kernel(loops.moving_average, lambda data: [data.normal(250_000)]),
    "seams": _Kernel(loops.seam_costs, lambda data: [data.uniform(20_000, 500)], is_in_place=True),
}


@contextmanager
def _against_numpy(kernel: _Kernel, setup: Setup) -> Iterator[Case]:
    arrays = kernel.inputs(_Data(setup))
    originals = [(array, array.copy()) for array in arrays if kernel.is_in_place]

    def restore() -> None:
        for array, original in originals:
            np.copyto(array, original)

    def call(fn: Callable[..., Any]) -> Any:
        result = fn(*arrays)
        return tuple(arrays) if kernel.is_in_place else result

    def way_on(executor: runnext.Executor) -> Way:
        return partial(call, in_parallel(kernel.fn, executor, setup, kernel.min_size))

    serial = partial(call, kernel.fn)
    expected = serial()
    if kernel.is_in_place:
        expected = tuple(array.copy() for array in expected)
    note = "" if kernel.min_size == DEFAULT_MIN_SIZE else f"with min_size={kernel.min_size}"
    with runnext.Executor(setup.workers) as executor:
        contenders: dict[str, Sequence[Way]] = {"runnext": [way_on(executor)], "NumPy": [serial]}
        yield Case(1, contenders, partial(agrees, expected), restore, note, way_on, serial)


KERNEL_CASES: dict[str, Builder] = {
    f"kernel-{name}": partial(_against_numpy, kernel) for name, kernel in _KERNELS.items()
}
LOOP_CASES: dict[str, Builder] = {
    f"loop-{name}": partial(_against_numpy, kernel) for name, kernel in _LOOPS.items()
}
