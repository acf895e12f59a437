"""A graph under race mode.

Its tasks are all submitted at once as ordinary tasks, since the schedule that is being tested must
choose their order, and not `get`.
"""

from collections import Counter
from typing import Any

from dask.utils import key_split

from runnext.core.lowlevel import Future
from runnext.dask.callbacks import CallbackState
from runnext.dask.evaluation import evaluate, references
from runnext.dask.graph import TaskGraph
from runnext.dask.internals import Key
from runnext.dask.mutation_check import MutationCheck
from runnext.dask.order import depth_first
from runnext.executor import Executor

# Values travel in lists of one, so that a future or a coroutine among them stays as it is.
Box = list[Any]


def run_in_race_mode(
    executor: Executor, graph: TaskGraph, callback_state: CallbackState | None
) -> dict[Key, Any]:
    """Keeps every value. Callbacks hear of each task afterwards, from the calling thread."""
    boxes: dict[Key, Box | Future[Box]] = {key: [value] for key, value in graph.literals.items()}
    check = MutationCheck(graph.literals.values())
    counts: Counter[str] = Counter()
    futures = []
    for task in _in_fixed_order(graph):
        key, is_shared = graph.keys[task], task < graph.wanted_count or len(graph.readers[task]) > 1
        name = _name(key, counts)
        call = _NodeCall(name, graph.nodes[task], is_shared, check)
        inputs = [boxes[source] for source in call.sources]
        boxes[key] = future = executor.options(name=name).submit(call, *inputs)
        futures.append((key, future))
    values = dict(graph.literals)
    try:
        for key, future in futures:
            values[key] = _await(key, future, callback_state)
    except BaseException:
        for _, future in reversed(futures):
            if not future.cancel():
                future.add_done_callback(Future._error)  # the first failure stands for the rest
        raise
    return values


def _await(key: Key, future: Future[Box], callback_state: CallbackState | None) -> Any:
    if callback_state is not None:
        callback_state.before(key)
    (value,) = future.result()
    if callback_state is not None:
        callback_state.after(key, value)
    return value


class _NodeCall:
    def __init__(self, name: str, node: Any, is_shared: bool, check: MutationCheck) -> None:
        self.sources = list(dict.fromkeys(references(node)))
        self._name, self._node, self._is_shared, self._check = name, node, is_shared, check

    def __call__(self, *boxes: Box) -> Box:
        values = {key: box[0] for key, box in zip(self.sources, boxes, strict=True)}
        with self._check.watching(self._name, self._node, values.values()):
            result = evaluate(self._node, values)
        if self._is_shared:
            self._check.share(result, f"the result of {self._name!r}")
        return [result]


def _name(key: Key, counts: Counter[str]) -> str:
    """Without the token in the key, which may differ from run to run."""
    stem = key_split(key)
    counts[stem] += 1
    if isinstance(key, tuple):
        return f"{stem}{list(key[1:])}"
    return stem if counts[stem] == 1 else f"{stem} #{counts[stem]}"


def _in_fixed_order(graph: TaskGraph) -> list[int]:
    """Each after its inputs, going by the order of arguments and not by hashes."""
    indices = {key: task for task, key in enumerate(graph.keys)}
    inputs = [[indices[key] for key in references(node) if key in indices] for node in graph.nodes]
    return depth_first([sources[::-1] for sources in inputs], graph.wanted_count)
