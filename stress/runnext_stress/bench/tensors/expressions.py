"""The elementwise expressions, each as NumPy code and in numexpr's language."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Expression(NamedTuple):
    terms: Callable[..., Any]
    text: str  # of the terms
    is_summed: bool = False
    ufunc: np.ufunc | None = None  # if that is all of it, so that it can be given `out=`

    def evaluate(self, *arrays: Any) -> Any:
        return self.terms(*arrays).sum() if self.is_summed else self.terms(*arrays)

    def inputs(self, elements: int) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        return {name: rng.random(elements) for name in inspect.signature(self.terms).parameters}


# Eight ops or more.
LONG = {
    "polynomial": Expression(
        lambda x: ((((0.3 * x - 1.2) * x + 0.7) * x - 2.5) * x + 1.1) * x + 4.0,
        "((((0.3 * x - 1.2) * x + 0.7) * x - 2.5) * x + 1.1) * x + 4.0",
    ),
    "arithmetic": Expression(
        lambda a, b, c: (a * b + c) * (a - c) / (b + 1.5) - 0.5 * c,
        "(a * b + c) * (a - c) / (b + 1.5) - 0.5 * c",
    ),
    "transcendental": Expression(
        lambda a, b: np.exp(-0.5 * a) * np.sin(3.0 * b) + np.log(1.0 + a * b),
        "exp(-0.5 * a) * sin(3.0 * b) + log(1.0 + a * b)",
    ),
    "sum": Expression(
        lambda a, b, c: (a - 2.0 * b + 0.5) ** 2 / (c * c + 1.0),
        "(a - 2.0 * b + 0.5) ** 2 / (c * c + 1.0)",
        is_summed=True,
    ),
}
# Every op is exactly rounded: 10, 8 and 14 of them.
ARITHMETIC = {
    "polynomial": LONG["polynomial"],
    "arithmetic": LONG["arithmetic"],
    "norm": Expression(
        lambda a, b, c: np.sqrt(a * a + b * b + c * c) * (a - b) / (1.0 + c) + (a + 2.0 * b) * c,
        "sqrt(a * a + b * b + c * c) * (a - b) / (1.0 + c) + (a + 2.0 * b) * c",
    ),
}
SHORT = {
    "add": Expression(lambda a, b: a + b, "a + b", ufunc=np.add),
    "scaled-add": Expression(lambda a, b: 2 * a + 3 * b, "2 * a + 3 * b"),
}
