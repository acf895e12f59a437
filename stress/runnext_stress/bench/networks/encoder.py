"""The sentence encoder that is timed, with random weights in the shapes of all-MiniLM-L6-v2.

`encode` is that of `examples/encoder.py`, which is not installed. A test holds the two alike.
"""

from math import sqrt
from typing import Any

import numpy as np
from scipy.special import erf

LAYERS, HEADS = 6, 12
_WORDS, _POSITIONS = 30_522, 512


def encode(weights: dict[str, Any], tokens: Any, mask: Any) -> Any:
    """A unit vector for each row of `tokens`. `mask` is 1 for a token and 0 for padding."""

    def linear(name: str, x: Any) -> Any:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: Any) -> Any:
        x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attend(name: str, x: Any) -> Any:
        query, key, value = (
            linear(f"{name}.{part}", x).reshape(*tokens.shape, HEADS, -1).transpose(0, 2, 1, 3)
            for part in ("query", "key", "value")
        )
        scores = query @ key.mT / sqrt(key.shape[-1]) + penalty
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares = shares / shares.sum(axis=-1, keepdims=True)
        return (shares @ value).transpose(0, 2, 1, 3).reshape(x.shape)

    def gelu(x: Any) -> Any:
        return 0.5 * x * (1 + erf(x / sqrt(2)))

    penalty = (mask[:, None, None, :] - 1) * 1e9
    x = weights["embeddings.word_embeddings.weight"][tokens]
    x = x + weights["embeddings.token_type_embeddings.weight"][0]
    x = norm("embeddings", x + weights["embeddings.position_embeddings.weight"][: x.shape[1]])
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        mixed = attend(f"{layer}.attention.self", x)
        x = norm(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", mixed))
        wide = gelu(linear(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", wide))
    total = (x * mask[..., None]).sum(axis=1)
    return total / np.sqrt((total * total).sum(axis=-1, keepdims=True))


def random_weights(width: int) -> dict[str, Any]:
    """`width` is 384 in the real one."""
    rng, weights = np.random.default_rng(0), {}

    def noise(*shape: int) -> Any:
        return rng.standard_normal(shape, "f4") / sqrt(shape[-1])

    def add_linear(name: str, inputs: int, outputs: int) -> None:
        weights.update({f"{name}.weight": noise(outputs, inputs), f"{name}.bias": noise(outputs)})

    def add_norm(name: str) -> None:
        weights[f"{name}.LayerNorm.weight"] = 1 + noise(width)
        weights[f"{name}.LayerNorm.bias"] = noise(width)

    for kind, rows in {"word": _WORDS, "position": _POSITIONS, "token_type": 2}.items():
        weights[f"embeddings.{kind}_embeddings.weight"] = noise(rows, width)
    add_norm("embeddings")
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            add_linear(f"{layer}.attention.{part}", width, width)
        add_norm(f"{layer}.attention.output")
        add_linear(f"{layer}.intermediate.dense", width, 4 * width)
        add_linear(f"{layer}.output.dense", 4 * width, width)
        add_norm(f"{layer}.output")
    return weights


def random_sentences(count: int, length: int) -> tuple[Any, Any]:
    """Tokens and their mask. All but the first sentence may end in padding."""
    rng = np.random.default_rng(1)
    lengths = [length, *rng.integers(length * 3 // 4, length + 1, count - 1)]
    mask = np.arange(length) < np.array(lengths)[:, None]
    return rng.integers(_WORDS, size=(count, length)) * mask, mask.astype("f4")
