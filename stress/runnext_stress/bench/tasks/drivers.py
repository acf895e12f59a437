"""Running a graph on each contender. Where a peer can be used in several ways, all are offered."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from runnext_stress.bench.tasks.graphs import Graph
from runnext_stress.bench.timing import Way


def serially(graph: Graph) -> list[Any]:
    values: list[Any] = []
    for fn, inputs in graph.nodes:
        values.append(fn(*map(values.__getitem__, inputs)) if inputs else fn())
    return [values[index] for index in graph.outputs]


def on_runnext(executor: Executor, graph: Graph) -> list[Any]:
    futures: list[Future[Any]] = []
    submit, future_at = executor.submit, futures.__getitem__
    for fn, inputs in graph.nodes:
        futures.append(submit(fn, *map(future_at, inputs)) if inputs else submit(fn))
    return [futures[index].result() for index in graph.outputs]


def thread_pool_ways(pool: ThreadPoolExecutor, graph: Graph) -> list[Way]:
    consumers: list[list[int]] = [[] for _ in graph.nodes]
    for index, (_, inputs) in enumerate(graph.nodes):
        for source in inputs:
            consumers[source].append(index)
    ways: list[Way] = [partial(_waiting_in_order, pool, graph)]
    if any(consumers):
        ways.append(partial(_submitting_when_ready, pool, graph, consumers))
    return ways


def as_dask(graph: Graph) -> tuple[dict[Any, Any], list[Any]]:
    """Its tasks and the keys of its outputs. Needs the `bench` extra."""
    from dask.task_spec import Task, TaskRef

    tasks = {
        ("node", index): Task(("node", index), fn, *(TaskRef(("node", i)) for i in inputs))
        for index, (fn, inputs) in enumerate(graph.nodes)
    }
    return tasks, [("node", index) for index in graph.outputs]


def dask_ways(pool: ThreadPoolExecutor, graph: Graph) -> list[Way]:
    """The graph is built, and the pool started, outside the timing."""
    from dask.threaded import get

    tasks, keys = as_dask(graph)
    return [partial(get, tasks, keys, pool=pool, chunksize=size) for size in (1, 8, 256)]


def _waiting_in_order(pool: ThreadPoolExecutor, graph: Graph) -> list[Any]:
    """Each task waits for its inputs. That cannot deadlock, as the pool starts tasks in order."""

    def after(fn: Callable[..., Any], *inputs: Future[Any]) -> Any:
        return fn(*[future.result() for future in inputs])

    futures: list[Future[Any]] = []
    submit, future_at = pool.submit, futures.__getitem__
    for fn, inputs in graph.nodes:
        futures.append(submit(after, fn, *map(future_at, inputs)) if inputs else submit(fn))
    return [futures[index].result() for index in graph.outputs]


def _submitting_when_ready(
    pool: ThreadPoolExecutor, graph: Graph, consumers: list[list[int]]
) -> list[Any]:
    """Each task submits the consumers for which it was the last input."""
    values: list[Any] = [None] * len(graph.nodes)
    missing = [len(inputs) for _, inputs in graph.nodes]
    outputs: dict[int, Future[Any]] = {index: Future() for index in graph.outputs}
    lock = threading.Lock()

    def run(index: int) -> None:
        fn, inputs = graph.nodes[index]
        values[index] = fn(*map(values.__getitem__, inputs))
        if index in outputs:
            outputs[index].set_result(values[index])
        for consumer in consumers[index]:
            with lock:
                missing[consumer] -= 1
                ready = not missing[consumer]
            if ready:
                pool.submit(run, consumer)

    for index, (_, inputs) in enumerate(graph.nodes):
        if not inputs:
            pool.submit(run, index)
    return [future.result() for future in outputs.values()]
