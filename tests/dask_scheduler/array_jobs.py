"""Array jobs made from a seed, and the memory that a scheduler's order would hold for them."""

import random
import warnings
from dataclasses import dataclass
from functools import partial

import dask
import dask.array as da
import numpy as np
import xarray
from dask.task_spec import Alias, Task, TaskRef

from runnext.dask.internals import as_nodes

SIDE = 12  # of a chunk
SCALE = 8192  # a byte here stands for so many, so that a chunk is about 9 MB


def noise(rng, shape, chunks=SIDE):
    return da.random.default_rng(rng.randrange(1 << 30)).random(shape, chunks=chunks)


def source(rng, most_chunks):
    counts = [1]
    while not most_chunks / 3 <= np.prod(counts) <= most_chunks:
        counts = [rng.choice([1, 2, 3, 5, 8, 12, 20, 40, 70]) for _ in range(rng.choice([2, 2, 3]))]
    chunks = (SIDE, SIDE) if len(counts) == 2 else (4, 6, 6)
    shape = tuple(np.multiply(counts, chunks).tolist())
    if rng.random() < 0.8:
        return noise(rng, shape, chunks)
    opened = dask.delayed(object, name=f"open-{rng.random()}", pure=True)()
    chunks = da.core.normalize_chunks(chunks, shape)
    return da.map_blocks(partial(load, [x[0] for x in chunks]), opened, chunks=chunks, dtype=float)


def load(shape, opened):
    return np.ones(shape)


def some_axes(rng, x):
    return tuple(sorted(rng.sample(range(x.ndim), rng.randint(1, x.ndim))))


def overlap(rng, x):
    depth = dict.fromkeys(some_axes(rng, x)[:2], 1)
    boundary = rng.choice(["none", "reflect", "periodic"])
    return x.map_overlap(np.negative, depth=depth, boundary=boundary, dtype=float)


def rechunk(rng, x):
    chunks, factor = list(x.chunksize), rng.choice([2, 3, 4, 6])
    longer, shorter = rng.sample(range(x.ndim), 2)
    chunks[longer] *= factor
    chunks[shorter] = max(2, chunks[shorter] // factor)
    return x.rechunk(tuple(chunks))


def transpose(rng, x):
    if x.ndim == 2 and max(x.numblocks) <= 3 * min(x.numblocks):
        square = x[: min(x.shape), : min(x.shape)]
        return square + square.T
    return x.T + noise(rng, x.T.shape, x.T.chunks)


def flip(rng, x):
    return x + da.flip(x, rng.randrange(x.ndim))


def difference(rng, x):
    return da.diff(x, axis=int(np.argmax(x.shape)))


def anomaly(rng, x):
    return x - x.mean(some_axes(rng, x), keepdims=True)


def broadcast(rng, x):
    axis = rng.randrange(x.ndim)
    row = x[(slice(None),) * axis + (slice(1),)]
    return x * noise(rng, row.shape, row.chunks)


def cumulative(rng, x):
    return x.cumsum(rng.randrange(x.ndim))


def labelled(x):
    return xarray.DataArray(x, dims=("time", "y", "x")[: x.ndim])


def grouped(rng, x):
    labels = np.arange(len(x)) // x.chunksize[0] % rng.choice([2, 3, 5])
    groups = labelled(x).assign_coords(label=("time", labels)).groupby("label")
    return (groups - groups.mean()).data


def rolling(rng, x):
    return labelled(x).rolling(time=min(3, len(x))).mean().data


def product(rng, x):
    if x.ndim > 2 or x.numblocks[1] > 5:
        return x * noise(rng, x.shape, x.chunks)
    return x @ noise(rng, (x.shape[1], 2 * SIDE), (x.chunks[1], SIDE))


STEPS = [overlap, rechunk, transpose, flip, difference, anomaly, broadcast, cumulative]
STEPS += [grouped, rolling, product]


class Sink:
    def __setitem__(self, where, block):
        pass


def outputs(rng, first, x):
    axes = some_axes(rng, x)
    match rng.choice(["mean", "mean", "sum", "several", "both ends", "store"]):
        case "mean":
            return x.mean(axes)
        case "sum":
            return x.sum(axes, split_every=rng.choice([2, 4, 32]))
        case "several":
            other = noise(rng, x.shape, x.chunks)
            return [(x * x).sum(axes), (x * other).sum(axes), other.max(some_axes(rng, x))]
        case "both ends":
            return [x.sum(axes), first.max(some_axes(rng, first))]
    return da.store(x, Sink(), lock=False, compute=False)


def generate(seed, most_chunks):
    """A job of one or two steps. Successive seeds go through the first steps in turn."""
    rng = random.Random(seed)
    x = first = source(rng, most_chunks)
    with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
        for step in [STEPS[seed % len(STEPS)], *rng.sample(STEPS, rng.choice([0, 0, 1]))]:
            x = step(rng, x)
        return outputs(rng, first, x)


def buffers_in(value):
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [buffer for part in parts for buffer in buffers_in(part)]
    if not isinstance(value, np.ndarray):
        return []
    return [value.base if isinstance(value.base, np.ndarray) else value]


@dataclass
class Recording:
    """A job as Dask's serial scheduler ran it."""

    nodes: dict
    wanted: list
    values: dict  # in the order in which they were made

    def peak(self, order):
        """The most bytes that are alive at once, if tasks run in this order."""
        spans = {}
        for time, keys in enumerate(
            [*[(x, *self.nodes[x].dependencies) for x in order], self.wanted]
        ):
            for buffer in buffers_in([self.values.get(key) for key in keys]):
                spans.setdefault(id(buffer), [time, time, buffer.nbytes])[1] = time
        changes = np.zeros(len(order) + 2)
        for start, end, size in spans.values():
            changes[start] += size
            changes[end + 1] -= size
        return changes.cumsum().max()

    def order_under(self, get):
        """Runs the graph again, with tasks that only hand back the recorded values."""
        order = []

        def replay(key, *inputs):
            order.append(key)
            return self.values[key]

        nodes = dict(self.nodes)
        for key in self.values:
            if not isinstance(node := nodes[key], Alias):
                nodes[key] = Task(key, partial(replay, key), *map(TaskRef, node.dependencies))
        get(nodes, self.wanted)
        return order


def record(job):
    recordings = []

    def get(graph, keys):
        recording = Recording(as_nodes(graph), list(dask.core.flatten(keys)), {})
        recordings.append(recording)
        note = (
            None,
            None,
            None,
            lambda key, value, *_: recording.values.update({key: value}),
            None,
        )
        return dask.get(recording.nodes, keys, callbacks=[note])

    dask.compute(job, scheduler=get)
    return recordings[0]


def scaled_size(value):
    return SCALE * sum(buffer.nbytes for buffer in buffers_in(value))
