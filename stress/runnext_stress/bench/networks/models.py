"""The networks that are timed, with random weights. Images are NHWC and filters HWIO."""

import operator
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import pairwise
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from runnext import nn

Layer = tuple[Any, Any]  # weights and bias


class Library(NamedTuple):
    conv: Callable[[Any, Layer, int], Any]
    relu: Callable[[Any], Any]
    add: Callable[[Any, Any], Any]
    pool: Callable[[Any], Any]
    mean_of_cells: Callable[[Any], Any]


OURS = Library(
    lambda x, layer, stride: (
        nn.conv2d(x, layer[0], stride=stride, padding=len(layer[0]) // 2) + layer[1]
    ),
    lambda x: np.maximum(x, 0),
    operator.add,
    lambda x: nn.max_pool(x, 3, stride=2, padding=1),
    lambda x: x.mean(axis=(1, 2)),
)


def pytorch() -> tuple[Library, Callable[..., Any]]:
    """Its ops, and what converts an array: images and filters keep their channels last."""
    torch = import_module("torch")
    ops = torch.nn.functional

    def convert(array: Any, order: tuple[int, ...] = (3, 2, 0, 1)) -> Any:
        tensor = torch.from_numpy(array)
        if array.ndim < 4:
            return tensor
        return tensor.permute(order).contiguous(memory_format=torch.channels_last)

    library = Library(
        lambda x, layer, stride: ops.conv2d(x, *layer, stride, layer[0].shape[-1] // 2),
        torch.relu_,
        operator.iadd,
        lambda x: ops.max_pool2d(x, 3, 2, 1),
        lambda x: x.mean((2, 3)),
    )
    return library, convert


def random_layers(shapes: list[tuple[int, ...]]) -> list[Layer]:
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal(shape, "f4") / sqrt(prod(shape[:-1])), rng.random(shape[-1], "f4") / 9)
        for shape in shapes
    ]


def resnet18_shapes(width: int) -> Iterator[tuple[int, ...]]:
    """`width` is 64 in the real one. Its batch norms are folded into its convolutions."""
    yield 7, 7, 3, width
    for inputs, outputs in pairwise(width * x for x in (1, 1, 1, 2, 2, 4, 4, 8, 8)):
        yield from [(1, 1, inputs, outputs)] * (inputs != outputs)
        yield from [(3, 3, inputs, outputs), (3, 3, outputs, outputs)]
    yield 8 * width, 1000


def resnet18(layers: list[Layer], x: Any, library: Library = OURS) -> Any:
    (conv, relu, add, pool, mean_of_cells), remaining = library, iter(layers)
    x = pool(relu(conv(x, next(remaining), 2)))
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        shortcut = conv(x, next(remaining), 2) if stride == 2 else x
        x = relu(add(conv(relu(conv(x, next(remaining), stride)), next(remaining), 1), shortcut))
    weights, bias = next(remaining)
    return mean_of_cells(x) @ weights + bias


def perceptron(layers: list[Layer], x: Any) -> Any:
    for weights, bias in layers[:-1]:
        x = np.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def small_convnet(layers: list[Layer], x: Any) -> Any:
    return perceptron(
        layers[1:], OURS.pool(OURS.relu(OURS.conv(x, layers[0], 1))).reshape(len(x), -1)
    )
