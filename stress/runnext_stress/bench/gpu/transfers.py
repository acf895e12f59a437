"""The benchmarks of a device that include transfers, beside CuPy used plainly and with streams."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import runnext
from runnext_devices.registry import open_device
from runnext_devices.streams.staging import CHUNK_BYTES, SLOTS
from runnext_stress.bench.gpu.peers import cupy_for, on_card, to_host
from runnext_stress.bench.model import Benchmark, Case, Setup
from runnext_stress.bench.timing import Way

_FRAMES = 24
_LAYERS = 8  # about as long on a current card as a frame's two copies on the host
_DEPTH = 3  # frames in flight on hand-written streams


def _pinned(cupy: Any, like: Any) -> Any:
    memory = cupy.cuda.alloc_pinned_memory(like.nbytes)
    return np.frombuffer(memory, like.dtype, like.size).reshape(like.shape)


def _network(xp: Any, frame: Any, weights: Any) -> Any:
    for _ in range(_LAYERS):
        frame = xp.tanh(frame @ weights)
    return frame


class _HandWrittenStreams:
    """Three streams and rings of pinned and device buffers, made once, driven by one thread."""

    def __init__(self, cupy: Any, frames: Sequence[Any], weights: Any) -> None:
        self.cupy, self.frames, self.weights = cupy, frames, weights
        self.streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        self.pinned = [[_pinned(cupy, frames[0]) for _ in range(2)] for _ in range(_DEPTH)]
        self.inputs = [cupy.empty(frames[0].shape, frames[0].dtype) for _ in range(_DEPTH)]

    def __call__(self) -> list[Any]:
        upload, compute, download = self.streams
        results: list[Any] = []
        in_flight: list[Any] = []

        def collect() -> None:
            event, pinned, _ = in_flight.pop(0)
            event.synchronize()
            results.append(pinned.copy())

        for index, frame in enumerate(self.frames):
            if len(in_flight) == _DEPTH:
                collect()
            (pinned_in, pinned_out), target = (
                self.pinned[index % _DEPTH],
                self.inputs[index % _DEPTH],
            )
            np.copyto(pinned_in, frame)
            target.set(pinned_in, stream=upload)
            compute.wait_event(upload.record())
            with compute:
                result = _network(self.cupy, target, self.weights)
            download.wait_event(compute.record())
            result.get(stream=download, out=pinned_out, blocking=False)
            in_flight.append((download.record(), pinned_out, result))
        while in_flight:
            collect()
        return results


@contextmanager
def _pipeline(setup: Setup) -> Iterator[Case]:
    """Frames go from ordinary host arrays, through a small network, into new host arrays."""
    cupy, rng = cupy_for(setup), np.random.default_rng(0)
    side = max(4, round((2048 if cupy else 256) * setup.scale**0.5))
    frames = [rng.random((side, side), np.float32) for _ in range(_FRAMES)]
    weights = rng.standard_normal((side, side), np.float32) / np.float32(side**0.5)
    sample = np.linspace(0, side - 1, 9, dtype=int)  # rows from each chunk of a transfer
    expected = [_network(np, frame[sample], weights) for frame in frames]

    def is_right(results: list[Any]) -> bool:
        pairs = zip(results, expected, strict=True)
        return all(np.allclose(result[sample], rows, atol=1e-3) for result, rows in pairs)

    with runnext.Executor(setup.workers, devices=[setup.device]) as executor, on_card(setup):
        resident = executor.tensor(weights, device=setup.device)

        def ours() -> list[Any]:
            sent = (executor.tensor(frame, copy=False, device=setup.device) for frame in frames)
            return [x.numpy() for x in [_network(np, x, resident).to("cpu") for x in sent]]

        contenders: dict[str, Sequence[Way]] = {"runnext": [ours]}
        if cupy is not None:
            theirs = cupy.asarray(weights, blocking=True)
            contenders["synchronous CuPy"] = [
                lambda: [_network(cupy, cupy.asarray(frame), theirs).get() for frame in frames]
            ]
            contenders["hand-written streams"] = [_HandWrittenStreams(cupy, frames, theirs)]
        yield Case(_FRAMES, contenders, is_right)


@contextmanager
def _large_send(setup: Setup) -> Iterator[Case]:
    """A send can be no faster than the slower of its two copies."""
    cupy = cupy_for(setup)
    source = np.random.default_rng(0).random(setup.scaled(1 << (26 if cupy else 22)))
    device = open_device(setup.device)
    contenders: dict[str, Sequence[Way]] = {
        "runnext": [lambda: runnext.SendContext(source, device).result()]
    }
    with on_card(setup):
        if cupy is not None:
            pinned, target = _pinned(cupy, source), cupy.empty(source.shape, source.dtype)
            pinned[...] = source
            step, stream = CHUNK_BYTES // source.itemsize, cupy.cuda.Stream(non_blocking=True)
            ring = [_pinned(cupy, source[:step]) for _ in range(SLOTS)]

            def pinned_copy() -> Any:
                target.set(pinned, stream=stream)
                stream.synchronize()
                return target

            def staging_copy() -> None:
                for index, start in enumerate(range(0, len(source), step)):
                    chunk = source[start : start + step]
                    np.copyto(ring[index % SLOTS][: len(chunk)], chunk)

            contenders |= {"pinned copy": [pinned_copy], "staging copy": [staging_copy]}
        yield Case(1, contenders, lambda got: got is None or np.array_equal(got.get(), source))


def _count_up(start: Any, steps: int) -> Any:
    for _ in range(steps):
        start = start + 1
    return to_host(start)


@contextmanager
def _launches(setup: Setup) -> Iterator[Case]:
    """Kernels so short that the time is the host's. The difference per task is what we add."""
    cupy, steps = cupy_for(setup), setup.scaled(5000)
    start = np.random.default_rng(0).integers(1000, size=256).astype(np.float32)  # sums are exact
    with runnext.Executor(setup.workers, devices=[setup.device]) as executor, on_card(setup):
        tensor = executor.tensor(start, device=setup.device)
        contenders: dict[str, Sequence[Way]] = {"runnext": [partial(_count_up, tensor, steps)]}
        if cupy is not None:
            contenders["CuPy"] = [partial(_count_up, cupy.asarray(start), steps)]
        yield Case(steps, contenders, partial(np.array_equal, start + steps))


BENCHMARKS = [
    Benchmark("device-pipeline", _pipeline),
    Benchmark("device-send", _large_send),
    Benchmark("device-launch", _launches),
]
