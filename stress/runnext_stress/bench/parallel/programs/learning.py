"""Models whose work is largely matrix products."""

from typing import Any

import numpy as np


def _layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    mean, variance = x.mean(axis=-1, keepdims=True), x.var(axis=-1, keepdims=True)
    return gain * (x - mean) / np.sqrt(variance + 1e-5) + bias


def _softmax(x: Any) -> Any:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def _attention(x: Any, weights: dict[str, Any], heads: int) -> Any:
    batch, length, width = x.shape
    q, k, v = (
        (x @ weights[name]).reshape(batch, length, heads, -1).transpose(0, 2, 1, 3)
        for name in "qkv"
    )
    scores = q @ k.transpose(0, 1, 3, 2) / (width // heads) ** 0.5
    return (_softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ weights["out"]


def transformer(x: Any, weights: dict[str, Any], steps: int) -> Any:
    for _ in range(steps):
        x = x + _attention(_layer_norm(x, weights["gain"], weights["bias"]), weights, heads=4)
        hidden = _layer_norm(x, weights["gain"], weights["bias"]) @ weights["up"]
        x = x + _gelu(hidden + weights["up_bias"]) @ weights["down"]
    return x


def logistic_regression(features: Any, steps: int) -> Any:
    labels = (features[:, 0] > features[:, 1]).astype(np.float64)
    w = np.zeros(features.shape[1])
    for _ in range(steps):
        predicted = 1 / (1 + np.exp(-(features @ w)))
        w -= 0.1 * (features.T @ (predicted - labels) / len(labels) + 0.01 * w)
    return w
