"""Rank sentences by their similarity to the first, with a transformer written in plain NumPy.

The weights and vocabulary are those of sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0). The
first run downloads them from Hugging Face (91 MB). `pip install ".[encoder]"` installs the packages
that this needs. The same `encode` function is timed on NumPy arrays and as a captured graph.
"""

import timeit
from functools import partial
from math import sqrt
from typing import Annotated

import numpy as np
import typer
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy.special import erf
from tokenizers import Padding, Tokenizer, Truncation

import runnext

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, MAX_TOKENS = 6, 12, 256
SENTENCES = [
    "How do I make my program use every core?",
    "The bread needs another ten minutes in the oven.",
    "A scheduler spreads the work over all the processors.",
    "She took the night train from Vienna to Venice.",
    "Threads run code in parallel.",
]


def encode(weights, tokens, mask):
    """A unit vector for each row of `tokens`. `mask` is 1 for a token and 0 for padding."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attend(name, x):
        query, key, value = (
            linear(f"{name}.{part}", x).reshape(*tokens.shape, HEADS, -1).transpose(0, 2, 1, 3)
            for part in ("query", "key", "value")
        )
        scores = query @ key.mT / sqrt(key.shape[-1]) + penalty
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares = shares / shares.sum(axis=-1, keepdims=True)
        return (shares @ value).transpose(0, 2, 1, 3).reshape(x.shape)

    def gelu(x):
        return 0.5 * x * (1 + erf(x / sqrt(2)))

    penalty = (mask[:, None, None, :] - 1) * 1e9  # so that padding gets no attention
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


def load_weights():
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def tokenize(sentences):
    """Return the tokens, padded to the longest sentence, and their mask."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    rows = tokenizer.encode_batch(sentences, padding=Padding(), truncation=Truncation(MAX_TOKENS))
    return np.array([x.ids for x in rows], "i8"), np.array([x.attention_mask for x in rows], "f4")


def captured(ex, weights, tokens, mask):
    """Return `encode` as a graph, which accepts any tokens and mask of these shapes."""
    tensors = {name: ex.tensor(array) for name, array in weights.items()}
    return ex.capture(partial(encode, tensors), tokens, mask)


def main(
    sentences: Annotated[list[str] | None, typer.Argument(show_default="five samples")] = None,
    workers: Annotated[int | None, typer.Option(min=1, show_default="all CPUs")] = None,
    explain: Annotated[bool, typer.Option(help="List the graph's kernels.")] = False,
):
    """Print each sentence with its cosine similarity to the first, from most to least similar."""
    sentences = sentences or SENTENCES
    weights, inputs = load_weights(), tokenize(sentences)
    with runnext.Executor(workers) as ex:
        graph = captured(ex, weights, *inputs)
        if explain:
            print(graph.explain())
        vectors = graph(*inputs).numpy()
        graph_seconds = min(timeit.repeat(lambda: graph(*inputs).numpy(), number=1))
    numpy_seconds = min(timeit.repeat(lambda: encode(weights, *inputs), number=1))
    cosines = vectors @ vectors[0]
    for number in np.argsort(-cosines, stable=True):
        print(f"{cosines[number]:5.2f}  {sentences[number]}")
    print(
        f"{graph_seconds * 1e3:.1f} ms captured, {numpy_seconds * 1e3:.1f} ms on arrays, "
        "each the best of five"
    )


if __name__ == "__main__":
    typer.run(main)
