"""`get`: Dask's contract for a scheduler."""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import dask.config

from runnext.core.lowlevel import positive
from runnext.dask.allocator import keep_freed_chunks
from runnext.dask.callbacks import CallbackRun, CallbackState
from runnext.dask.evaluation import evaluate
from runnext.dask.graph import TaskGraph, flatten, pick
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
    """Compute `keys` of a Dask graph on a runnext executor, in place of `dask.threaded.get`.

    You seldom call it yourself. Give it to Dask, as in `x.compute(scheduler=runnext.dask.get)` or
    `dask.config.set(scheduler=runnext.dask.get)`. Dask's configuration supplies the defaults of
    `num_workers`, `pool`, `cache` and `rerun_exceptions_locally`.

    Args:
        dsk: A Dask graph, or an object with `__dask_graph__`.
        keys: A key of the graph, or nested lists of keys.
        executor: The executor that runs the tasks. By default it is `runnext.default_executor()`.
        num_workers: The most tasks that run at once. If the default executor has fewer workers, the
            call makes an executor of its own. An executor that you pass is never exceeded.
        pool: A runnext executor, which is used as `executor`. Of any other pool, only the size is
            used.
        cache: A mapping that holds the results while the graph runs, as in Dask.
        callbacks: Dask's callback tuples. By default they are the active ones, such as a
            `ProgressBar`.
        rerun_exceptions_locally: Run a failed task again on the calling thread, for a debugger.
        **ignored: Options for other schedulers, such as `chunksize`.

    Returns:
        The value of `keys`. For lists of keys it is tuples of values, nested in the same way.

    Raises:
        Exception: The first error of a task, unchanged. No further task starts after it.
        KeyError: If one of `keys` is not in the graph.
        ValueError: If a task depends on a key that is not in the graph.
        RuntimeError: If the graph has a cycle.
        TypeError: If `executor` is not a `runnext.Executor`.
    """
    pool = pool or dask.config.get("pool", None)
    if executor is None and isinstance(pool, Executor):
        executor = pool
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"executor must be a runnext.Executor, not {type(executor).__name__}")
    width = num_workers or dask.config.get("num_workers", None)
    width = getattr(pool, "_max_workers", None) or getattr(pool, "_processes", None) or width
    width = None if width is None else positive("num_workers", width, rounds_up=True)
    store = dask.config.get("cache", None) if cache is None else cache
    if rerun_exceptions_locally is None:
        rerun_exceptions_locally = dask.config.get("rerun_exceptions_locally", False)

    nodes = as_nodes(dsk)
    with borrow_callbacks(callbacks) as active, _wide_enough(executor, width) as (executor, width):
        if not active and store is None:
            return _compute(executor, width, nodes, keys, None, bool(rerun_exceptions_locally))
        callback_state = CallbackState(active, nodes, {} if store is None else store)
        has_failed = True
        try:
            callback_state.start()
            nodes = as_nodes(nodes)
            result = _compute(
                executor, width, nodes, keys, callback_state, bool(rerun_exceptions_locally)
            )
            has_failed = False
            return result
        finally:
            callback_state.finish(has_failed=has_failed)


@contextmanager
def _wide_enough(given: Executor | None, width: int | None) -> Iterator[tuple[Executor, int]]:
    """An executor and how many of its workers to use. Only the default one is replaced."""
    executor = given or default_executor()
    size = executor._max_workers
    if width is None or width <= size or given is not None or executor._dispatcher.in_race_mode:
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
    callback_state: CallbackState | None,
    reruns: bool,
) -> Any:
    wanted = flatten(keys)
    graph = TaskGraph(nodes, wanted, {} if callback_state is None else callback_state.store)
    order = _order_or_raise(graph, nodes)
    if callback_state is not None:
        callback_state.start_state(graph, order, wanted)
    if executor._dispatcher.in_race_mode:
        from runnext.dask.race_mode import run_in_race_mode  # which loads the race detector

        return pick(keys, run_in_race_mode(executor, graph, callback_state))
    keep_freed_chunks()
    if callback_state is None:
        run = GraphRun(executor._scheduler, graph, order, width)
    else:
        run = CallbackRun(executor._scheduler, graph, order, width, callback_state)
    try:
        run.compute()
        if run.errors:
            if reruns and run.rerun is not None:
                evaluate(*run.rerun)
            raise run.errors[0]
        return pick(keys, run.values if callback_state is None else callback_state.store)
    finally:
        run.drop_results()


def _order_or_raise(graph: TaskGraph, nodes: dict[Key, Any]) -> Sequence[int]:
    order = initial_order(graph)
    if len(order) < len(graph.keys):
        raise_for_cycle(nodes)
    return order
