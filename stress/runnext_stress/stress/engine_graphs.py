"""Random graphs for the native engine: captured functions, and jobs of Python nodes.

Each graph runs many times with new inputs, from threads and from tasks at once. The engine is far
faster than NumPy's calls on such small arrays, so NumPy computes a whole batch of runs together.
All values are 64-bit integers that wrap around, so the right result is exact.
"""

import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import runnext
from runnext.core.lowlevel import Job, run_job
from runnext_stress.stress.settings import Fault, Round
from runnext_stress.stress.task_runs import InjectedError
from runnext_stress.stress.trial import Trial

_BATCH = 32  # runs that one thread issues, and that NumPy computes together
_FAULT_RATE = 0.03  # of runs
_ROW = 160  # elements
_MAX_STEPS = 1500
_MAX_NODES = 700  # enough for the successors of one node to overflow a queue
# A tile that sleeps lets other threads join its job, even under the GIL or on a busy machine.
_TILES_PER_SLEEP = 101


class _EngineTrial(Trial):
    """Runs some batches at once, on two plain threads and in tasks, and the rest alone."""

    def __init__(self, executor: runnext.Executor, rng: random.Random, batches: int) -> None:
        super().__init__(executor)
        seeds = [rng.getrandbits(32) for _ in range(batches)]
        self._together, self._alone = seeds[1::2], seeds[::2]
        while len(self._together) < 2:  # in a small round; these take nothing more from `rng`
            self._together.append(seeds[0] + len(self._together) + 1)

    def play(self) -> None:
        with ThreadPoolExecutor(2, "stress-engine") as threads:
            futures: list[Future[None]] = [
                (threads if seed % 3 else self.executor).submit(self._run_batch, seed)
                for seed in self._together
            ]
            with runnext.blocking():
                threads.shutdown()
        for future in futures:
            future.result()

    def play_alone(self) -> None:
        """Only an idle worker helps with a job, so most steals happen here."""
        for seed in self._alone:
            self._run_batch(seed)

    def _run_batch(self, seed: int) -> None:
        raise NotImplementedError


def _faults_of_batch(seed: int, kinds: Sequence[str]) -> list[str | None]:
    rng = random.Random(seed)
    return [
        rng.choice(kinds) if kinds and rng.random() < _FAULT_RATE else None for _ in range(_BATCH)
    ]


def _random_words(seed: int, *shape: int) -> Any:
    return np.random.default_rng(seed).integers(0, 2**64, shape, np.uint64)


class Update(NamedTuple):
    """`update(rows[target], combine(rows[first], rows[second]))`, in place, on slices of them."""

    update: np.ufunc
    combine: Callable[[Any, Any], Any]
    target: tuple[int, slice]
    first: tuple[int, slice]
    second: tuple[int, slice]


# No update loses information, so one step that is lost, repeated or early changes the result.
_UPDATES = (np.add, np.subtract, np.bitwise_xor)
_ELEMENTWISE = (np.add, np.multiply, np.bitwise_xor, np.maximum)


def _reduced(a: Any, b: Any) -> Any:
    return (a ^ b).sum(axis=-1, keepdims=True)


def _sorted(a: Any, b: Any) -> Any:
    """The engine has no loop for this, so its node calls back into Python."""
    return np.sort(a + b, axis=-1)


def _all_pairs(a: Any, b: Any) -> Any:
    """On whole rows, this is enough work for several tiles."""
    return ((a[..., None] ^ b[..., None, :]) * a[..., None, :]).max(axis=-1)


@dataclass(frozen=True)
class Function:
    """Steps on slices of a few rows. Slices of different lengths cannot share a kernel."""

    rows: int
    steps: tuple[Update, ...]

    def __call__(self, start: Any, divisor: Any, positions: Any) -> Any:
        """On tensors, or on arrays with a leading axis of runs."""
        rows = [start[..., row, :].copy() for row in range(self.rows)]
        for index, (update, combine, *parts) in enumerate(self.steps):
            target, first, second = (rows[row][..., part] for row, part in parts)
            update(target, combine(first, second), out=target)
            if index == len(self.steps) // 2:  # the two ops that a run's inputs can make fail
                rows[0] += np.signbit((rows[-1] & 1).astype(float) - 0.5 / divisor)
                rows[-1] ^= np.take(rows[0], positions, axis=-1)
        return np.concatenate(rows, axis=-1)


def generate_function(rng: random.Random, length: int) -> Function:
    rows = rng.choice((3, 8, 24))

    def part(size: int) -> tuple[int, slice]:
        start = rng.randint(0, _ROW - size)
        return rng.randrange(rows), slice(start, start + size)

    steps = []
    kinds = (*_ELEMENTWISE, _reduced, _sorted, _all_pairs)
    for combine in rng.choices(kinds, (100, 100, 100, 100, 20, 2, 1), k=length):
        size = _ROW if combine is _all_pairs else rng.randint(2, 40)
        steps.append(Update(rng.choice(_UPDATES), combine, part(size), part(size), part(size)))
    return Function(rows, tuple(steps))


class ReplayTrial(_EngineTrial):
    kind = "captured graph"

    def __init__(self, executor: runnext.Executor, rng: random.Random, settings: Round) -> None:
        super().__init__(executor, rng, settings.size // 1400 + 1)
        self._function = generate_function(rng, min(settings.size // 16 + 1, _MAX_STEPS))
        self._faults = ["zero divisor", "bad index"] * (Fault.ERRORS in settings.faults)
        self._faults += ["cancel"] * (Fault.CANCELLATIONS in settings.faults)
        self._graph: Any = None

    def play(self) -> None:
        start = np.zeros((self._function.rows, _ROW), np.uint64)
        self._graph = self.executor.capture(self._function, start, np.ones(1), np.arange(_ROW))
        super().play()

    def _run_batch(self, seed: int) -> None:
        starts = _random_words(seed, _BATCH, self._function.rows, _ROW)
        positions = np.random.default_rng(seed).permutation(_ROW)
        faults = _faults_of_batch(seed, self._faults)
        results = [self._replay(x, positions, y) for x, y in zip(starts, faults, strict=True)]
        expected = self._function(starts, np.ones(1), positions)
        for result, right, fault in zip(results, expected, faults, strict=True):
            self._compare(result, right, fault)

    def _replay(self, start: Any, positions: Any, fault: str | None) -> Any:
        divisor = np.array([0.0 if fault == "zero divisor" else 1.0])
        if fault == "bad index":
            positions = positions + 1
        if fault != "cancel":
            with np.errstate(divide="raise"):
                return self._graph(start, divisor, positions)
        with self.executor.group() as group:
            result = self._graph(start, divisor, positions)
            group.cancel()
        return result

    def _compare(self, result: Any, right: Any, fault: str | None) -> None:
        due = {"zero divisor": FloatingPointError, "bad index": IndexError}.get(fault or "")
        try:
            values = result.numpy()
        except (Exception, CancelledError) as error:
            if fault == "cancel" and isinstance(error, CancelledError):
                self.events.append(Fault.CANCELLATIONS)
            elif type(error) is due:
                self.events.append(Fault.ERRORS)
            else:
                self.problems.append(f"a replay raised {error!r}")
            return
        if due is not None:
            self.problems.append(f"a replay with a {fault} raised no {due.__name__}")
        elif not np.array_equal(values, right):
            self.problems.append("a replay's result differs from NumPy's")


class Node(NamedTuple):
    tiles: int
    after: tuple[int, ...]


def generate_nodes(rng: random.Random, count: int) -> list[Node]:
    """With a short reach the graph is deep and narrow. A hub readies many nodes at once."""
    reach, hub_share = rng.choice((2, 16, count)), rng.choice((0, 0.1, 0.7))
    nodes = [Node(1, ())]
    for index in range(1, count):
        near = range(max(0, index - reach), index)
        after = {0} if rng.random() < hub_share else {*rng.choices(near, k=rng.randrange(4))}
        nodes.append(Node(rng.choice((1, 1, 1, 1, 1, 2, 7)), tuple(after)))
    return nodes


def tile_value(start: Any, inputs: Sequence[Any], tile: int) -> Any:
    """On integers, or on arrays with an element for each run."""
    return ((start + sum(inputs)) * 0x9E3779B97F4A7C15 + tile) & (2**64 - 1)


class PythonJobTrial(_EngineTrial):
    """Its tiles note what they do, so it also sees one that runs twice or after a failure."""

    kind = "engine job"

    def __init__(self, executor: runnext.Executor, rng: random.Random, settings: Round) -> None:
        super().__init__(executor, rng, min(settings.size // 3000 + 1, 4))
        self._nodes = generate_nodes(rng, rng.randint(1, min(settings.size // 10 + 1, _MAX_NODES)))
        self._faults = [x for x in (Fault.ERRORS, Fault.CANCELLATIONS) if x in settings.faults]

    def _run_batch(self, seed: int) -> None:
        rng, starts = random.Random(seed), _random_words(seed, _BATCH)
        sums: list[Any] = []
        for tiles, after in self._nodes:
            inputs = [sums[x] for x in after]
            sums.append(sum(tile_value(starts, inputs, tile) for tile in range(tiles)))
        expected = np.stack(sums, axis=1).tolist()
        faults = _faults_of_batch(seed, self._faults)
        for start, right, fault in zip(starts.tolist(), expected, faults, strict=True):
            self._run_job(start, right, fault, rng.randrange(len(self._nodes)))

    def _run_job(self, start: int, right: list[int], fault: str | None, fault_at: int) -> None:
        nodes = self._nodes
        values: list[list[int]] = [[] for _ in nodes]  # each tile appends its own

        def run_tile(index: int, tile: int) -> None:
            if index == fault_at and tile == 0 and fault is not None:
                self.events.append(fault)
                if fault == Fault.ERRORS:
                    raise InjectedError(index)
                return job.cancel()
            if (start + index + tile) % _TILES_PER_SLEEP == 0:
                time.sleep(1e-5)
            inputs = [sum(values[x]) for x in nodes[index].after]
            values[index].append(tile_value(start, inputs, tile))

        job = Job([(partial(run_tile, index), *node) for index, node in enumerate(nodes)])
        status = None
        try:
            run_job(self.executor._scheduler, job)
        except (InjectedError, CancelledError) as error:
            status = Fault.ERRORS if isinstance(error, InjectedError) else Fault.CANCELLATIONS
        if status != fault:
            self.problems.append(f"it ended with {status or 'success'}, not {fault or 'success'}")
        self.problems += _check_nodes(nodes, values, right, may_skip=fault is not None)[:1]


def _check_nodes(
    nodes: Sequence[Node], values: list[list[int]], right: list[int], *, may_skip: bool
) -> list[str]:
    problems = []
    for index, ((tiles, after), own) in enumerate(zip(nodes, values, strict=True)):
        if len(own) > tiles or (len(own) < tiles and not may_skip):
            problems.append(f"node {index} ran {len(own)} tiles, and has {tiles}")
        elif may_skip and own and any(len(values[x]) < nodes[x].tiles for x in after):
            problems.append(f"node {index} ran, though one that it follows did not finish")
        elif len(own) == tiles and sum(own) % 2**64 != right[index]:
            problems.append(f"the value of node {index} differs from NumPy's")
    return problems
