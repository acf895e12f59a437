import contextvars
import gc
import operator
import os
import signal
import threading
import traceback
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial

import dask
import dask.array as da
import dask.bag
import numpy as np
import pytest
from dask.task_spec import Alias, DataNode, List, Task, TaskRef
from hypothesis import given, settings
from hypothesis import strategies as st

import runnext
import runnext.dask
from runnext.dask.graph import TaskGraph
from runnext.dask.tasks import NodeTask
from support import PATIENCE, all_parked, fail, run_child, until, workers_held


def inc(x):
    return x + 1


def test_old_style_graphs_and_nested_keys(get):
    graph = {"x": 1, ("y", 0): (inc, "x"), "z": (sum, ["x", ("y", 0), (inc, 10)]), "same": "z"}
    assert get(graph, "same") == 14
    assert get(graph, ("y", 0)) == 2
    assert get(graph, [["x"], [], [("y", 0), ["z", "z"]]]) == ((1,), (), (2, (14, 14)))
    assert get(graph, []) == ()


def test_nodes_of_every_kind(get):
    class Doubled(Task):
        def __call__(self, values=()):
            assert set(values) == self.dependencies
            return 2 * super().__call__(values)

    nodes = [
        DataNode("a", 3),
        Alias("b", "a"),
        Doubled("c", inc, TaskRef("b")),
        Task(
            "d",
            dict,
            x=List(TaskRef("a"), 1),
            y=Task(None, dict, k=TaskRef("c")),
            z=TaskRef("b"),
            n=0,
        ),
    ]
    expected = {"x": [3, 1], "y": {"k": 8}, "z": 3, "n": 0}
    assert get({node.key: node for node in nodes}, "d") == expected


@pytest.mark.parametrize("length", [3, 30])
def test_a_fused_task_runs_each_part_once(get, length):
    calls = []

    def step(*inputs):
        calls.append(None)
        return sum(inputs)

    parts = [Task(i + 1, step, TaskRef(i), TaskRef(i), TaskRef(0)) for i in range(length)]
    graph = {0: DataNode(0, 1), "out": Task.fuse(*parts, key="out")}
    assert get(graph, "out") == 2 ** (length + 1) - 1
    assert len(calls) == length


def test_collections(get):
    x = np.arange(600.0).reshape(20, 30)
    array = da.from_array(x, chunks=7)
    with dask.config.set(scheduler=get):
        np.testing.assert_allclose((array - array.mean(0)).std(1), (x - x.mean(0)).std(1))
        np.testing.assert_array_equal((array + 1).persist().compute(), x + 1)
        assert dask.bag.range(100, npartitions=7).map(inc).sum().compute() == 5050
        assert dask.compute({"a": dask.delayed(inc)(1)}, 5, unknown_option=1) == ({"a": 2}, 5)


@settings(max_examples=100)
@given(st.lists(st.lists(st.integers(0, 99), max_size=4), min_size=1, max_size=60), st.data())
def test_random_graphs_run_each_needed_task_once(picks, data):
    calls = []

    def mix(index, *inputs):
        calls.append(index)
        return hash((index, *inputs))

    keys = [index if index % 3 else ("k", index) for index in range(len(picks))]
    graph = {
        key: Task(key, mix, index, *[TaskRef(keys[pick % index]) for pick in picks[index] if index])
        for index, key in enumerate(keys)
    }
    wanted = data.draw(st.lists(st.sampled_from(keys), min_size=1))
    expected = dask.get(graph, wanted)
    needed = sorted(calls)
    calls.clear()
    with runnext.Executor(3) as ex:
        assert runnext.dask.get(graph, wanted, executor=ex) == expected
    assert sorted(calls) == needed


def test_a_long_chain(get):
    graph = {("x", i): (inc, ("x", i - 1)) for i in range(1, 20_000)} | {("x", 0): 0}
    assert get(graph, ("x", 19_999)) == 19_999


def test_futures_and_coroutines_are_values_like_any_other(get):
    async def later():
        pass

    pending = runnext.Future()
    graph = {"a": Task("a", lambda: pending), "b": Task("b", lambda x: x, TaskRef("a"))}
    assert get(graph, "b") is pending
    coroutine = get({"a": (later,)}, "a")
    assert coroutine.cr_frame is not None
    coroutine.close()


@pytest.mark.parametrize(
    ("graph", "key"),
    [
        ({"a": (inc, "b"), "b": (inc, "a")}, "a"),
        ({"a": (max, "b", "r"), "b": (inc, "a"), "r": (int,)}, "a"),
        ({"a": Task("a", inc, TaskRef("gone"))}, "a"),
        ({"a": 1}, "b"),
    ],
)
def test_a_bad_graph_raises_what_dask_does(get, graph, key):
    with pytest.raises((RuntimeError, ValueError, KeyError)) as stock:
        dask.get(graph, key)
    with pytest.raises(stock.type) as ours:
        get(graph, key)
    assert str(ours.value).split()[:2] == str(stock.value).split()[:2]


@pytest.mark.parametrize("kind", [ValueError, StopIteration, SystemExit, CancelledError])
@pytest.mark.not_in_race_mode
def test_an_error_is_raised_as_itself(get, kind):
    error = kind("bad")
    with pytest.raises(kind) as caught:
        get({"a": Task("a", fail, error), "b": (inc, "a")}, "b")
    assert caught.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"


def test_an_error_does_not_wait_for_running_tasks_and_starts_no_more(ex, get):
    started, release, later = threading.Event(), threading.Event(), []
    graph = {
        "slow": (lambda: started.set() or release.wait(PATIENCE),),
        "bad": (lambda: started.wait(PATIENCE) and 1 / 0,),
        "next": (lambda _: later.append(1), "slow"),
    }
    with pytest.raises(ZeroDivisionError):
        get(graph, ["next", "bad"])
    release.set()
    until(lambda: all_parked(ex))
    assert not later


def test_a_kept_error_keeps_no_other_results(single, no_collector):
    made = []

    def make():
        made.append(weakref.ref(array := np.ones(10)))
        return array

    graph = {"kept": (make,), "small": (len, "kept"), "bad": (operator.truediv, "small", 0)}
    with pytest.raises(ZeroDivisionError) as caught:
        runnext.dask.get(graph, ["kept", "bad"], executor=single)
    assert caught.value.__traceback__ is not None
    until(lambda: made[0]() is None)


@pytest.mark.not_in_race_mode
def test_a_run_leaves_no_cycles(ex, get, no_collector):
    get({("x", i): (np.ones, 10) for i in range(5)}, [("x", i) for i in range(5)])
    until(lambda: all_parked(ex))
    # Not `isinstance`, which raises for any dead weak proxy in the process.
    until(lambda: not [item for item in gc.get_objects() if type(item) in (NodeTask, TaskGraph)])


def test_rerunning_a_failed_task_on_the_calling_thread(get):
    threads = []

    def bad(x):
        threads.append(threading.current_thread())
        raise ValueError(x)

    with dask.config.set(rerun_exceptions_locally=True), pytest.raises(ValueError, match="2"):
        get({"a": (inc, 1), "b": (bad, "a")}, "b")
    assert [thread is threading.current_thread() for thread in threads] == [False, True]


def test_tasks_get_copies_of_the_callers_context(get):
    variable = contextvars.ContextVar("variable")
    variable.set("caller")
    graph = {"a": (variable.set, "task"), "b": (lambda _: variable.get(), "a")}
    assert get(graph, "b") == "caller"


def test_nested_compute_on_one_worker(single):
    def fib(n):
        return n if n < 2 else sum(dask.compute(*map(dask.delayed(fib), (n - 1, n - 2))))

    with dask.config.set(scheduler=partial(runnext.dask.get, executor=single)):
        assert dask.delayed(fib)(8).compute() == 21


@pytest.mark.not_in_race_mode
def test_a_deadlock_through_get_is_found(ex, get):
    own = runnext.Future()
    outer = ex.submit(get, {"a": (lambda: own.result().result(),)}, "a")
    own.set_result(outer)
    with pytest.raises(runnext.DeadlockError, match=r"runnext\.dask\.get"):
        outer.result()


def meeting_of(count):
    barrier = threading.Barrier(count)
    graph = {("x", i): (barrier.wait, PATIENCE) for i in range(count)}
    return graph, list(graph)


@pytest.mark.parametrize("how", ["argument", "config", "pool"])
def test_more_workers_than_the_default_executor_has(how):
    count = runnext.default_executor()._max_workers + 3
    with ThreadPoolExecutor(count) as pool:
        options = {"argument": {"num_workers": count}, "config": {}, "pool": {"pool": pool}}[how]
        with dask.config.set(num_workers=count if how == "config" else None):
            assert sorted(runnext.dask.get(*meeting_of(count), **options)) == list(range(count))


@pytest.mark.not_in_race_mode
def test_num_workers_bounds_the_tasks_in_the_queues(ex, get):
    running = []

    def alone():
        running.append(None)
        with runnext.blocking():
            until(lambda: not ex._scheduler.pool.has_work())
        return len(running), running.pop()

    graph = {("x", i): (alone,) for i in range(20)}
    assert set(get(graph, list(graph), num_workers=1)) == {(1, None)}


def test_bad_arguments(get):
    with pytest.raises(ValueError, match="num_workers must be greater than 0"):
        get({"a": 1}, "a", num_workers=-1)
    with pytest.raises(TypeError, match=r"executor must be a runnext\.Executor"):
        get({"a": 1}, "a", executor="threads")


def test_a_closed_executor_refuses(ex, get):
    ex.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        get({"a": (inc, 1)}, "a")


@pytest.mark.not_in_race_mode
@pytest.mark.parametrize("cancels", [False, True])
def test_shutdown_in_the_middle(ex, get, cancels):
    graph = {"a": (lambda: ex.shutdown(wait=False, cancel_futures=cancels) or 1,), "b": (inc, "a")}
    if cancels:
        with pytest.raises(CancelledError):
            get(graph, "b")
    else:
        assert get(graph, "b") == 2


def test_a_cancelled_group_stops_the_graph(ex, get):
    ran = []
    with ex.group() as group:
        graph = {"a": (group.cancel,), "b": (ran.append, "a")}
        future = group.submit(get, graph, "b")
    assert future.cancelled()
    assert not ran


def test_ctrl_c_stops_the_graph_and_spares_the_executor(ex, get, ctrl_c):
    release, ran, seen = threading.Event(), [], []

    def interrupt_once(*_):
        if not seen:
            seen.append(True)
            raise KeyboardInterrupt

    def press():  # again and again, since Python misses a signal that comes just as it blocks
        until(lambda: release.is_set() or os.kill(os.getpid(), signal.SIGINT))

    signal.signal(signal.SIGINT, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        get({"a": (press,), "b": (ran.append, "a")}, "b")
    release.set()
    until(lambda: all_parked(ex))
    assert not ran
    assert get({"a": (inc, 1)}, "a") == 2


def test_graphs_from_many_threads(ex, get, eager_switching):
    total = da.ones((40, 40), chunks=4).sum()
    with ThreadPoolExecutor(4) as callers:
        with workers_held(ex):
            futures = [callers.submit(total.compute, scheduler=get) for _ in range(8)]
        assert [future.result() for future in futures] == [1600] * 8


def test_it_needs_neither_distributed_nor_an_executor():
    child = run_child("""
        import sys
        sys.modules["distributed"] = None
        import runnext
        assert "dask" not in sys.modules
        import dask, runnext.dask
        print(dask.delayed(sum)([1, 2]).compute(scheduler=runnext.dask.get))
    """)
    assert (child.stdout, child.stderr) == ("3\n", "")
