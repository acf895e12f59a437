"""The benchmarks of unchanged NumPy functions, on tensors and on arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import runnext
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import ArrayBenchmark, Case, Setup
from runnext_stress.bench.tensors import kernels
from runnext_stress.bench.tensors.running import on_tensors
from runnext_stress.bench.timing import Way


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
    needs: tuple[str, ...] = ()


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
    "black-scholes": _Kernel(kernels.black_scholes, _options, needs=("scipy",)),
    "haversine": _Kernel(kernels.haversine, _journeys),
    "softmax": _Kernel(kernels.softmax, _activations),
    "layer-norm": _Kernel(kernels.layer_norm, _layer),
    "gelu": _Kernel(kernels.gelu, _activations),
    "jacobi": _Kernel(kernels.jacobi, lambda data: [data.uniform(2000, 2000) for _ in range(2)]),
    "heat": _Kernel(kernels.heat, lambda data: [data.uniform(2000, 2000)], is_in_place=True),
    "pairwise": _Kernel(kernels.pairwise_distances, lambda data: [data.paired(2500, 3)]),
    "k-means": _Kernel(
        kernels.nearest_centres, lambda data: [data.normal(100_000, 16), data.unscaled(16, 16)]
    ),
    "standardise": _Kernel(kernels.standardise, lambda data: [data.normal(250_000, 64)]),
    "adam": _Kernel(kernels.adam, _optimiser_state, is_in_place=True),
    "logistic-loss": _Kernel(kernels.logistic_loss, _predictions),
}
_ALONG_AN_AXIS: dict[str, Callable[[Any], Any]] = {
    "sort": np.sort,
    "argsort": np.argsort,
    "fft": np.fft.rfft,
    "fft2": np.fft.fft2,
    "cumsum": lambda x: np.cumsum(x, axis=1),
    "median": lambda x: np.median(x, axis=1),
    "percentile": lambda x: np.percentile(x, [5, 95], axis=1),
}


@contextmanager
def _against_numpy(kernel: _Kernel, setup: Setup) -> Iterator[Case]:
    arrays = kernel.inputs(_Data(setup))
    originals = [(array, array.copy()) for array in arrays if kernel.is_in_place]

    def restore() -> None:
        for array, original in originals:
            np.copyto(array, original)

    def call(*operands: Any) -> Any:
        result = kernel.fn(*operands)
        return operands if kernel.is_in_place else result

    def way_on(executor: runnext.Executor) -> Way:
        return partial(on_tensors, executor, call, *arrays)

    serial = partial(call, *arrays)
    expected = serial()
    if kernel.is_in_place:
        expected = tuple(array.copy() for array in expected)
    with runnext.Executor(setup.workers) as executor:
        contenders: dict[str, Sequence[Way]] = {"runnext": [way_on(executor)], "NumPy": [serial]}
        yield Case(1, contenders, partial(agrees, expected), restore, way_on=way_on, serial=serial)


BENCHMARKS = [
    *(
        ArrayBenchmark(f"kernel-{name}", partial(_against_numpy, x), needs=x.needs, group="kernels")
        for name, x in _KERNELS.items()
    ),
    *(
        ArrayBenchmark(
            f"axis-{name}",
            partial(_against_numpy, _Kernel(fn, lambda data: [data.normal(2048, 2048)])),
            group="ops along an axis",
        )
        for name, fn in _ALONG_AN_AXIS.items()
    ),
]
