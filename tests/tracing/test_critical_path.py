"""The critical path and the speed-up, on a clock that only the program moves."""

import concurrent.futures
import threading

import pytest

import runnext
from runnext.tensor.host import parallel_for
from runnext.tracing import log, recorder
from support import until


@pytest.fixture
def spend(monkeypatch):
    """With one worker, and a caller that waits, one thread spends time at once."""
    now = [0.0]
    for module in (log, recorder):
        monkeypatch.setattr(module, "clock", lambda: now[0])

    def spend(seconds, *inputs):
        now[0] += seconds

    return spend


def once_the_caller_waits(ex, trace, submit):
    """Hold the worker until then, or the caller would seem to be busy meanwhile."""
    pause = log.PAUSE, threading.get_ident()

    def pauses():
        return [(x[0], x[2]) for x in trace._log.so_far().events()].count(pause)

    before = pauses()
    ex.submit(until, lambda: pauses() > before)
    return submit()


def path_of(summary):
    return {name: seconds for name, seconds in summary.critical_path.items() if seconds}


def test_a_diamond(single, spend):
    def diamond():
        top = single.options(name="top").submit(spend, 1)
        sides = [single.options(name=f"side {n}").submit(spend, n, top) for n in (2, 3, 4)]
        return single.options(name="bottom").submit(spend, 2, *sides)

    with single.trace() as trace:
        once_the_caller_waits(single, trace, diamond).result()
    summary = trace.summary()
    assert (summary.seconds, summary.utilisation) == (12, {"worker 0": 1})
    assert path_of(summary) == {"side 4": 4, "bottom": 2, "top": 1}
    assert next(iter(summary.by_op)) == "side 4"
    assert [summary.speedup(n) for n in (1, 2, 3, 100)] == [1, 12 / 8, 12 / 7, 12 / 7]


@pytest.mark.parametrize("wait", [runnext.Future.result, lambda x: concurrent.futures.wait([x])])
def test_a_caller_that_waits_for_each_task_gains_nothing(single, spend, wait):
    with single.trace() as trace:
        for _ in range(5):
            wait(once_the_caller_waits(single, trace, lambda: single.submit(spend, 1)))
    assert sum(trace.summary().critical_path.values()) == 5
    assert trace.summary().speedup() == 1


def test_the_callers_own_code_limits_the_gain(single, spend):
    def batch():
        return single.gather([single.options(name="task").submit(spend, 1) for _ in range(8)])

    with single.trace() as trace:
        spend(3)
        once_the_caller_waits(single, trace, batch).result()
        spend(1)
    summary = trace.summary()
    assert path_of(summary) == {"(own code)": 4, "task": 1}
    assert summary.utilisation == {"worker 0": 8 / 12}
    assert [summary.speedup(n) for n in (2, 4, 1000)] == [12 / 8, 12 / 6, 12 / 5]
    assert "1.5x on 2 workers, 2.0x on 4, 2.4x on any number" in str(summary)


@pytest.mark.parametrize("inline", [True, False])
def test_children_run_beside_the_rest_of_their_parent(spend, inline):
    def parent():
        spend(1)
        children = [ex.options(name="child").submit(spend, 4) for _ in range(2)]
        spend(2)
        for child in children:
            child.result()
        spend(1)

    with runnext.Executor(1, inline=inline) as ex, ex.trace() as trace:
        once_the_caller_waits(ex, trace, lambda: ex.options(name="parent").submit(parent)).result()
    summary = trace.summary()
    assert (summary.by_op["parent"].seconds, summary.by_op["child"].seconds) == (4, 8)
    assert path_of(summary) == {"child": 4, "parent": 2}


def test_a_shutdown_is_a_wait(spend):
    with runnext.Executor(1) as ex, ex.trace() as trace:
        once_the_caller_waits(ex, trace, lambda: [ex.submit(spend, 1) for _ in range(4)])
        ex.shutdown()
    assert trace.summary().speedup() == 4


def test_a_task_follows_every_one_of_many_inputs(single, spend):
    def wide():
        inputs = [single.submit(spend, 5 if n == 20 else 0) for n in range(50)]
        return single.submit(spend, 1, *inputs)

    with single.trace() as trace:
        once_the_caller_waits(single, trace, wide).result()
    assert sum(trace.summary().critical_path.values()) == 6


def test_dask_tasks_follow_their_graph_and_not_each_other(single, spend):
    import runnext.dask

    graph = {("part", n): (spend, 1) for n in range(6)}
    with single.trace() as trace:
        whole = {**graph, "total": (spend, 2, *graph)}
        once_the_caller_waits(
            single, trace, lambda: runnext.dask.get(whole, "total", executor=single)
        )
    assert path_of(trace.summary()) == {"total": 2, "part": 1}


@pytest.mark.parametrize("setter", ["a task", "another executor"])
def test_the_path_goes_through_other_futures(single, ex, spend, setter):
    def chain():
        first, bare = single.options(name="first").submit(spend, 1), runnext.Future()
        if setter == "a task":
            single.options(name="middle").submit(lambda _: bare.set_result(spend(2)), first)
            return single.options(name="last").submit(spend, 4, bare)
        return single.options(name="last").submit(spend, 4, ex.submit(spend, 2, first))

    with single.trace() as trace:
        once_the_caller_waits(single, trace, chain).result()
    middle = "middle" if setter == "a task" else "(outside the executor)"
    assert path_of(trace.summary()) == {"first": 1, middle: 2, "last": 4}


def test_it_says_when_the_caller_may_only_have_been_waiting(single, spend):
    with single.trace() as trace:
        until(single.submit(spend, 1).done)
        spend(0.1)
    assert "If that was only waiting" in str(trace.summary())


def test_the_pieces_of_an_op_could_all_run_at_once(single, spend, monkeypatch):
    monkeypatch.setattr(parallel_for, "perf_counter", log.clock)
    with single.trace() as trace:
        pieces = [lambda: spend(1)] * 6
        single._scheduler.tracer.call(
            "op", parallel_for.run_in_parallel, single._scheduler, "op", pieces, calls_blas=False
        )
    assert path_of(trace.summary()) == {"op": 1}
    assert trace.summary().speedup(3) == 3
