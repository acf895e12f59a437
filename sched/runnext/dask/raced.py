"""A graph under race mode: ordinary tasks, all submitted at once, for the schedule to order."""

from collections import Counter
from typing import Any

from dask.utils import key_split

from runnext.core.future import Future
from runnext.dask.evaluation import evaluate, references
from runnext.dask.graph import Graph
from runnext.dask.internals import Key
from runnext.dask.reporting import Reporter
from runnext.executor import Executor
from runnext.race.findings import Finding, Trouble
from runnext.race.reach import explore_from
from runnext.race.run import current_run

# Values travel in lists of one, so that a future or a coroutine among them stays as it is.
Box = list[Any]


def run_raced(executor: Executor, graph: Graph, reporter: Reporter | None) -> dict[Key, Any]:
    """Keeps every value. Callbacks hear of each task afterwards, from the calling thread."""
    boxes: dict[Key, Box | Future[Box]] = {key: [value] for key, value in graph.literals.items()}
    names = dict.fromkeys(graph.literals, "")
    tasks = _in_fixed_order(graph)
    # Changing any other input harms nobody.
    shared = {*graph.literals, *graph.keys[: graph.wanted_count]}
    shared.update(key for key, found in zip(graph.keys, graph.readers, strict=True) if found[1:])
    counts: Counter[str] = Counter()
    futures = []
    for task in tasks:
        key, node = graph.keys[task], graph.nodes[task]
        names[key] = name = _name(key, counts)
        sources = list(dict.fromkeys(references(node)))
        is_store = "store" in key_split(key).split("-")  # which writes its target by design
        guarded = {each: names[each] for each in sources if each in shared and not is_store}
        call = _Call(name, node, sources, guarded)
        boxes[key] = future = executor.options(name=name).submit(call, *map(boxes.get, sources))
        futures.append((key, future))
    values = dict(graph.literals)
    try:
        for key, future in futures:
            if reporter is not None:
                reporter.before(key)
            (values[key],) = future.result()
            if reporter is not None:
                reporter.after(key, values[key])
    except BaseException:
        for _, future in reversed(futures):
            if not future.cancel():
                future.add_done_callback(Future._error)  # the first failure stands for the rest
        raise
    return values


class _Call:
    def __init__(self, name: str, node: Any, sources: list[Key], guarded: dict[Key, str]) -> None:
        self.name, self.node, self.sources, self.guarded = name, node, sources, guarded

    def __call__(self, *boxes: Box) -> Box:
        values = {key: box[0] for key, box in zip(self.sources, boxes, strict=True)}
        before = [
            (maker, array, array.tobytes())
            for key, maker in self.guarded.items()
            for _, array in explore_from([("", values[key])]).arrays
        ]
        result = evaluate(self.node, values)
        for maker, array, contents in before:
            if array.tobytes() != contents and (run := current_run()) is not None:
                what = f"the result of {maker!r}" if maker else "an array in the graph"
                text = f"the Dask task {self.name!r} changes its input, {what}, which is shared"
                run.findings.append(Finding(Trouble.RACE, text, self.name))
        return [result]


def _name(key: Key, counts: Counter[str]) -> str:
    """Without the token in the key, which may differ from run to run."""
    stem = key_split(key)
    counts[stem] += 1
    if isinstance(key, tuple):
        return f"{stem}{list(key[1:])}"
    return stem if counts[stem] == 1 else f"{stem} #{counts[stem]}"


def _in_fixed_order(graph: Graph) -> list[int]:
    """Each after its inputs, going by the order of arguments and not by hashes."""
    indices = {key: task for task, key in enumerate(graph.keys)}
    order, seen = [], set()
    stack = list(reversed(range(graph.wanted_count)))
    while stack:
        task = stack.pop()
        if task < 0:
            order.append(~task)
        elif task not in seen:
            seen.add(task)
            sources = [indices[key] for key in references(graph.nodes[task]) if key in indices]
            stack += [~task, *reversed(sources)]
    return order
