"""The benchmarks of a captured sentence encoder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.model import ArrayBenchmark, Case, Setup, is_installed
from runnext_stress.bench.timing import Way

_TOKENS = 40
_HEAD_WIDTH = 32
_SENTENCES_A_RUN = 16  # at least, so that a run is long beside the waking of threads


@contextmanager
def _encoder(sentences: int, setup: Setup) -> Iterator[Case]:
    """A time runs from the arrays of tokens to the array of vectors."""
    from runnext_stress.bench.networks import encoder, encoder_peer  # they need SciPy

    weights = encoder.random_weights(encoder.HEADS * min(setup.scaled(_HEAD_WIDTH), _HEAD_WIDTH))
    inputs = encoder.random_sentences(sentences, _TOKENS)
    calls = max(1, setup.scaled(_SENTENCES_A_RUN) // sentences)

    def repeated(fn: Callable[[Any, Any], Any]) -> list[Way]:
        return [lambda: [fn(*inputs) for _ in range(calls)]]

    with runnext.Executor(setup.workers) as executor:
        tensors = {name: executor.tensor(array) for name, array in weights.items()}
        graph = executor.capture(partial(encoder.encode, tensors), *inputs)
        contenders: dict[str, Sequence[Way]] = {
            "runnext": repeated(lambda tokens, mask: graph(tokens, mask).numpy()),
            "NumPy": repeated(partial(encoder.encode, weights)),
        }
        if is_installed("onnx") and is_installed("onnxruntime"):
            peer = encoder_peer.on_onnx_runtime(weights, inputs[0].shape, setup.workers)
            contenders["ONNX Runtime"] = repeated(peer)
        check = partial(np.allclose, b=encoder.encode(weights, *inputs), atol=1e-5)
        yield Case(calls * sentences, contenders, check, task="sentence")


BENCHMARKS = [
    ArrayBenchmark(
        f"encoder-{count}",
        partial(_encoder, count),
        needs=("scipy",),
        peers=("onnx", "onnxruntime"),
    )
    for count in (1, 32)
]
