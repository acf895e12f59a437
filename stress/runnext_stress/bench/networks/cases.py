"""The benchmarks of `runnext.nn` and of the tape."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

import runnext
from runnext import nn
from runnext_stress.bench.model import Benchmark, Case, Setup, is_installed
from runnext_stress.bench.networks import models
from runnext_stress.bench.networks.models import Layer
from runnext_stress.bench.timing import Way

Problem = tuple[Callable[[list[Layer], Any], Any], list[Layer], Any]  # network, layers, inputs


def _problem(network: Any, shapes: Any, inputs: tuple[int, ...]) -> Problem:
    layers = models.random_layers(list(shapes))
    return network, layers, np.random.default_rng(1).standard_normal(inputs, "f4")


def _resnet_problem(setup: Setup) -> Problem:
    shrink = min(1.0, setup.scale) ** (1 / 4)
    side, batch = round(224 * shrink), max(8, setup.scaled(8))
    shapes = models.resnet18_shapes(round(64 * shrink))
    return _problem(models.resnet18, shapes, (batch, side, side, 3))


def _perceptron_problem(setup: Setup) -> Problem:
    shapes = [(784, 1024), (1024, 1024), (1024, 10)]
    return _problem(models.perceptron, shapes, (setup.scaled(1024), 784))


def _small_problem(setup: Setup) -> Problem:
    shapes = [(3, 3, 1, 16), (256, 64), (64, 10)]
    return _problem(models.small_convnet, shapes, (setup.scaled(64), 8, 8, 1))


def _loaded(executor: runnext.Executor, layers: list[Layer], x: Any) -> tuple[list[Layer], Any]:
    return [(executor.tensor(w), executor.tensor(b)) for w, b in layers], executor.tensor(x)


def _on_pytorch(workers: int, layers: list[Layer], images: Any) -> Way:
    @cache  # at the warm-up, so that a benchmark with no use for PyTorch does not import it
    def load() -> tuple[list[Layer], Any, models.Library]:
        library, convert = models.pytorch()
        theirs = [(convert(w), convert(b)) for w, b in layers]
        return theirs, convert(images, (0, 3, 1, 2)), library

    def run() -> Any:
        torch = import_module("torch")
        torch.set_num_threads(workers)
        with torch.inference_mode():
            return models.resnet18(*load()).numpy()

    return run


@contextmanager
def _resnet(setup: Setup) -> Iterator[Case]:
    network, layers, images = _resnet_problem(setup)

    def way_on(executor: runnext.Executor) -> Way:
        loaded, x = _loaded(executor, layers, images)
        graph = executor.capture(partial(network, loaded), x)
        return lambda: graph(x).numpy()

    with runnext.Executor(setup.workers) as executor, runnext.Executor(1) as single:
        loaded = _loaded(executor, layers, images)
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [way_on(executor)],
            "runnext, not captured": [lambda: network(*loaded).numpy()],
            "runnext, 1 worker": [way_on(single)],
        }
        if is_installed("torch"):
            contenders["PyTorch"] = [_on_pytorch(setup.workers, layers, images)]
            contenders["PyTorch, 1 thread"] = [_on_pytorch(1, layers, images)]
        expected = contenders["runnext, not captured"][0]()
        check = partial(np.allclose, b=expected, atol=1e-3)
        yield Case(len(images), contenders, check, task="image", way_on=way_on)


@contextmanager
def _gradient(make: Callable[[Setup], Problem], setup: Setup) -> Iterator[Case]:
    """runnext's time covers the forward pass on a tape, and the gradient for every weight."""
    network, arrays, inputs = make(setup)
    with runnext.Executor(setup.workers) as executor:
        layers, x = _loaded(executor, arrays, inputs)
        classes = len(arrays[-1][1])
        one_hot = executor.tensor(np.eye(classes, dtype="f4")[np.arange(len(inputs)) % classes])

        def loss() -> Any:
            return -(nn.log_softmax(network(layers, x)) * one_hot).sum() / len(inputs)

        def with_gradient() -> float:
            with runnext.Tape() as tape:
                tape.watch(layers)
                value = loss()
            executor.gather([x for pair in tape.gradient(value, layers) for x in pair]).result()
            return float(value)

        contenders: dict[str, Sequence[Way]] = {
            "runnext": [with_gradient],
            "runnext, loss alone": [lambda: float(loss())],
        }
        yield Case(len(inputs), contenders, partial(np.allclose, b=float(loss())), task="input")


BENCHMARKS = [
    Benchmark("resnet", _resnet, peers=("torch",)),
    Benchmark("gradient-resnet", partial(_gradient, _resnet_problem)),
    Benchmark("gradient-perceptron", partial(_gradient, _perceptron_problem)),
    Benchmark("gradient-small", partial(_gradient, _small_problem)),
]
