"""The benchmarks of a device, beside CuPy used plainly and with hand-written streams.

A simulated device has no peers, and runs only runnext's side.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

import runnext
from runnext_devices.cuda.cards import survey
from runnext_devices.registry import open_device
from runnext_devices.streams.staging import CHUNK_BYTES, SLOTS
from runnext_stress.bench.model import Builder, Case, Setup
from runnext_stress.bench.timing import Way

_FRAMES = 24
_LAYERS = 8  # about as long on a current card as a frame's two copies on the host
_DEPTH = 3  # frames in flight on hand-written streams


def _cupy(setup: Setup) -> Any:
    return survey().cupy if setup.device.startswith("cuda:") else None


def _on_card(setup: Setup) -> AbstractContextManager[object]:
    cupy = _cupy(setup)
    return nullcontext() if cupy is None else cupy.cuda.Device(int(setup.device.partition(":")[2]))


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
            (pinned_in, pinned_out), on_card = (
                self.pinned[index % _DEPTH],
                self.inputs[index % _DEPTH],
            )
            np.copyto(pinned_in, frame)
            on_card.set(pinned_in, stream=upload)
            compute.wait_event(upload.record())
            with compute:
                result = _network(self.cupy, on_card, self.weights)
            download.wait_event(compute.record())
            result.get(stream=download, out=pinned_out, blocking=False)
            in_flight.append((download.record(), pinned_out, result))
        while in_flight:
            collect()
        return results


@contextmanager
def _pipeline(setup: Setup) -> Iterator[Case]:
    """Frames go from ordinary host arrays, through a small network, into new host arrays."""
    cupy, rng = _cupy(setup), np.random.default_rng(0)
    side = max(4, round((2048 if cupy else 256) * setup.scale**0.5))
    frames = [rng.random((side, side), np.float32) for _ in range(_FRAMES)]
    weights = rng.standard_normal((side, side), np.float32) / np.float32(side**0.5)
    expected = [_network(np, frame[:2], weights) for frame in frames]

    def is_right(results: list[Any]) -> bool:
        pairs = zip(results, expected, strict=True)
        return all(np.allclose(result[:2], rows, atol=1e-3) for result, rows in pairs)

    with runnext.Executor(setup.workers, devices=[setup.device]) as executor, _on_card(setup):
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
    cupy = _cupy(setup)
    source = np.arange(setup.scaled(1 << (26 if cupy else 22)))
    device = open_device(setup.device)
    contenders: dict[str, Sequence[Way]] = {
        "runnext": [lambda: runnext.SendContext(source, device).result()]
    }
    with _on_card(setup):
        if cupy is not None:
            pinned, on_card = _pinned(cupy, source), cupy.empty(source.shape, source.dtype)
            pinned[...] = source
            step, stream = CHUNK_BYTES // source.itemsize, cupy.cuda.Stream(non_blocking=True)
            ring = [_pinned(cupy, source[:step]) for _ in range(SLOTS)]

            def pinned_copy() -> Any:
                on_card.set(pinned, stream=stream)
                stream.synchronize()
                return on_card

            def staging_copy() -> None:
                for index, start in enumerate(range(0, len(source), step)):
                    chunk = source[start : start + step]
                    np.copyto(ring[index % SLOTS][: len(chunk)], chunk)

            contenders |= {"pinned copy": [pinned_copy], "staging copy": [staging_copy]}
        yield Case(1, contenders, lambda got: got is None or np.array_equal(got.get(), source))


def _count_up(start: Any, steps: int) -> float:
    for _ in range(steps):
        start = start + 1
    return float(start[0])


@contextmanager
def _launches(setup: Setup) -> Iterator[Case]:
    """Kernels so short that the time is the host's. The difference per task is what we add."""
    cupy, steps, zeros = _cupy(setup), setup.scaled(5000), np.zeros(256, np.float32)
    with runnext.Executor(setup.workers, devices=[setup.device]) as executor, _on_card(setup):
        tensor = executor.tensor(zeros, device=setup.device)
        contenders: dict[str, Sequence[Way]] = {"runnext": [partial(_count_up, tensor, steps)]}
        if cupy is not None:
            contenders["CuPy"] = [partial(_count_up, cupy.asarray(zeros), steps)]
        yield Case(steps, contenders, lambda got: got == steps)


DEVICE_CASES: dict[str, Builder] = {
    "device-pipeline": _pipeline,
    "device-send": _large_send,
    "device-launch": _launches,
}
