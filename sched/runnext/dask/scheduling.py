"""Dask's contract for a scheduler."""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import dask.config

from runnext.core.lowlevel import positive
from runnext.dask.allocator import keep_freed_chunks
from runnext.dask.callbacks import CallbackRun, CallbackState
from runnext.dask.evaluation import evaluate
from runnext.dask.graph import Graph, flatten, pick
from runnext.dask.internals import Callback, Key, Nodes, as_nodes, borrow_callbacks, raise_for_cycle
from runnext.dask.order import initial_order
from runnext.dask.run import GraphRun
from runnext.defaults import default_executor
from runnext.executor import Executor


def get(
    dsk: Any,
    keys: Any,
    *,
    executor: Executor | None = None,
    num_workers: int | None = None,
    pool: Any = None,
    cache: MutableMapping[Any, Any] | None = None,
    callbacks: Iterable[Callback] | None = None,
    rerun_exceptions_locally: bool | None = None,
    **ignored: Any,
) -> Any:
    """Compute `keys` of a Dask graph or expression. Give it to Dask as `scheduler=`.

    It runs on `executor`, or else on the default one, `num_workers` tasks at a time.
    The other arguments are those of `dask.threaded.get`, but `pool` gives only its size.
    """
    pool = pool or dask.config.get("pool", None)
    if executor is None and isinstance(pool, Executor):
        executor = pool
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"executor must be a runnext.Executor, not {type(executor).__name__}")
    width = num_workers or dask.config.get("num_workers", None)
    width = getattr(pool, "_max_workers", None) or getattr(pool, "_processes", None) or width
    width = None if width is None else positive("num_workers", width)
    store = dask.config.get("cache", None) if cache is None else cache
    if rerun_exceptions_locally is None:
        rerun_exceptions_locally = dask.config.get("rerun_exceptions_locally", False)

    nodes = as_nodes(dsk)
    with borrow_callbacks(callbacks) as active, _wide_enough(executor, width) as (executor, width):
        if not active and store is None:
            return _compute(executor, width, nodes, keys, None, bool(rerun_exceptions_locally))
        reporter = CallbackState(active, nodes, {} if store is None else store)
        has_failed = True
        try:
            reporter.start()
            nodes = as_nodes(nodes)
            result = _compute(
                executor, width, nodes, keys, reporter, bool(rerun_exceptions_locally)
            )
            has_failed = False
            return result
        finally:
            reporter.finish(has_failed=has_failed)


@contextmanager
def _wide_enough(given: Executor | None, width: int | None) -> Iterator[tuple[Executor, int]]:
    """An executor and how many of its workers to use. Only the default one is replaced."""
    executor = given or default_executor()
    size = executor._max_workers
    if width is None or width <= size or given is not None or executor._dispatcher.is_watched:
        yield executor, min(width or size, size)
        return
    executor = Executor(width)
    try:
        yield executor, width
    finally:
        executor.shutdown(wait=False)


def _compute(
    executor: Executor,
    width: int,
    nodes: Nodes,
    keys: Any,
    reporter: CallbackState | None,
    reruns: bool,
) -> Any:
    wanted = flatten(keys)
    graph = Graph(nodes, wanted, {} if reporter is None else reporter.store)
    order = _order_or_raise(graph, nodes)
    if reporter is not None:
        reporter.start_state(graph, order, wanted)
    if executor._dispatcher.is_watched:
        from runnext.dask.race_mode import run_in_race_mode

        return pick(keys, run_in_race_mode(executor, graph, reporter))
    keep_freed_chunks()
    if reporter is None:
        run = GraphRun(executor._scheduler, graph, order, width)
    else:
        run = CallbackRun(executor._scheduler, graph, order, width, reporter)
    try:
        run.compute()
        if run.errors:
            if reruns and run.rerun is not None:
                evaluate(*run.rerun)
            raise run.errors[0]
        return pick(keys, run.values if reporter is None else reporter.store)
    finally:
        run.let_go()


def _order_or_raise(graph: Graph, nodes: dict[Key, Any]) -> Sequence[int]:
    order = initial_order(graph)
    if len(order) < len(graph.keys):
        raise_for_cycle(nodes)
    return order
