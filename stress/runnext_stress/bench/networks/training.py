"""Training a classifier of one hidden layer with Adam, as each contender's users would write it."""

from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import runnext
from runnext import nn

_INPUTS, _HIDDEN, _CLASSES, _BATCH = 64, 128, 10, 64
_RATE, _BETA_1, _BETA_2, _EPSILON = 1e-3, 0.9, 0.999, 1e-8

Batch: TypeAlias = tuple[Any, Any]  # inputs, and their classes as one-hot rows


class Outcome(NamedTuple):
    loss: float  # on the last batch
    weights: list[Any]


def random_batches(count: int) -> list[Batch]:
    """The classes follow from the inputs, so there is something to learn."""
    rng = np.random.default_rng(1)
    inputs = rng.standard_normal((count, _BATCH, _INPUTS), "f4")
    classes = (inputs @ rng.standard_normal((_INPUTS, _CLASSES))).argmax(-1)
    return [*zip(inputs, np.eye(_CLASSES, dtype="f4")[classes], strict=True)]


def agrees(expected: Outcome, got: Outcome) -> bool:
    """Rounding can switch a unit off for one input, which moves its weights by part of a step."""
    pairs = zip(expected.weights, got.weights, strict=True)
    return abs(got.loss / expected.loss - 1) < 1e-4 and all(
        x.dtype == y.dtype and np.abs(x - y).max() < _RATE / 2 for x, y in pairs
    )


def _first_weights() -> list[Any]:
    rng, weights = np.random.default_rng(0), []
    for inputs, outputs in ((_INPUTS, _HIDDEN), (_HIDDEN, _CLASSES)):
        matrix = rng.standard_normal((inputs, outputs), "f4") * (2 / inputs) ** 0.5
        weights += [matrix, np.zeros(outputs, "f4")]
    return weights


class Trainer:
    weights: list[Any]

    def restart(self) -> None:
        """Go back to the first weights, with no step taken."""
        raise NotImplementedError

    def step(self, x: Any, one_hot: Any) -> Any:
        """Update the weights, and return the loss from before."""
        raise NotImplementedError

    def train(self, batches: Sequence[Batch]) -> Outcome:
        for batch in batches:
            loss = self.step(*batch)
        return Outcome(float(loss), [self._read(x) for x in self.weights])

    def _read(self, weight: Any) -> Any:
        """A copy, as a tensor counts as plain while an array over its memory lives."""
        return np.array(weight)


class _WithOwnAdam(Trainer):
    """The same update in place serves arrays and tensors."""

    _count: Any

    def __init__(self, put: Callable[[Any], Any]) -> None:
        self.weights = [put(x) for x in _first_weights()]
        self._moments = [(np.zeros_like(x), np.zeros_like(x)) for x in self.weights]

    def restart(self) -> None:
        for weight, first, (m, v) in zip(
            self.weights, _first_weights(), self._moments, strict=True
        ):
            weight[...], m[...], v[...] = first, 0, 0

    def _update(self, gradients: Sequence[Any]) -> None:
        self._count += 1
        root = (1 - _BETA_2**self._count) ** 0.5
        rate, epsilon = _RATE * root / (1 - _BETA_1**self._count), _EPSILON * root
        for weight, gradient, (m, v) in zip(self.weights, gradients, self._moments, strict=True):
            m *= _BETA_1
            m += (1 - _BETA_1) * gradient
            v *= _BETA_2
            v += (1 - _BETA_2) * gradient * gradient
            weight -= rate * m / (np.sqrt(v) + epsilon)


class ByHand(_WithOwnAdam):
    """NumPy, with gradients worked out on paper."""

    def __init__(self) -> None:
        super().__init__(np.asarray)
        self._count = 0

    def restart(self) -> None:
        super().restart()
        self._count = 0

    def step(self, x: Any, one_hot: Any) -> Any:
        w1, b1, w2, b2 = self.weights
        hidden = np.maximum(x @ w1 + b1, 0)
        scores = hidden @ w2 + b2
        scores -= scores.max(1, keepdims=True)
        powers = np.exp(scores)
        totals = powers.sum(1, keepdims=True)
        loss = -((scores - np.log(totals)) * one_hot).sum() / len(x)
        outer = (powers / totals - one_hot) / len(x)
        inner = (outer @ w2.T) * (hidden > 0)
        self._update([x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)])
        return loss


class OnTape(_WithOwnAdam):
    def __init__(self, executor: runnext.Executor) -> None:
        super().__init__(executor.tensor)
        self._count = executor.tensor(np.zeros((), "f4"))

    def restart(self) -> None:
        super().restart()
        self._count[...] = 0
        for tensor in (self._count, *self.weights, *chain(*self._moments)):
            self._read(tensor)  # so that no write is left for the timing

    def step(self, x: Any, one_hot: Any) -> Any:
        w1, b1, w2, b2 = self.weights
        with runnext.Tape() as tape:
            tape.watch(self.weights)
            scores = np.maximum(x @ w1 + b1, 0) @ w2 + b2
            loss = -(nn.log_softmax(scores) * one_hot).sum() / len(x)
        self._update(tape.gradient(loss, self.weights))
        return loss


class Captured(OnTape):
    def __init__(self, executor: runnext.Executor, example: Batch) -> None:
        super().__init__(executor)
        self.graph = executor.capture(super().step, *example)

    def step(self, x: Any, one_hot: Any) -> Any:
        return self.graph(x, one_hot)


class InPyTorch(Trainer):
    """Eager, with its fused optimizer."""

    def __init__(self, threads: int) -> None:
        self._torch = import_module("torch")
        self._torch.set_num_threads(threads)
        self.restart()

    def restart(self) -> None:
        self.weights = [self._torch.tensor(x, requires_grad=True) for x in _first_weights()]
        self._optimizer = self._torch.optim.Adam(
            self.weights, _RATE, (_BETA_1, _BETA_2), _EPSILON, fused=True
        )

    def step(self, x: Any, one_hot: Any) -> Any:
        torch, (w1, b1, w2, b2) = self._torch, self.weights
        scores = torch.addmm(b2, torch.addmm(b1, torch.from_numpy(x), w1).relu(), w2)
        loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(one_hot))
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def _read(self, weight: Any) -> Any:
        return weight.detach().numpy()
