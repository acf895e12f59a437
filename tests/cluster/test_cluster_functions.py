"""Users' own functions on a cluster."""

import asyncio
import concurrent.futures
import os
import threading
from concurrent.futures import CancelledError
from itertools import chain

import numpy as np
import pytest
import trio

import runnext
from conformance.clusters import Gate, cluster_held, connect, start_empty, tasks_of, until_empty
from support import AWKWARD, PATIENCE, assert_same, awkward, fail, until

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")

X = np.arange(24.0).reshape(4, 6)


def receives(ex):
    return ex.stats().devices["cluster"].receives


def test_it_runs_there_and_options_keep_the_device(there):
    assert there.submit(os.getpid).result() != os.getpid()
    assert there.options(name="n").submit(os.getpid).result() != os.getpid()
    assert there.options(device="cpu").submit(os.getpid).result() == os.getpid()
    assert list(there.map(pow, [2, 3], [3, 2])) == [8, 9]


@pytest.mark.parametrize("text", ["", "caf\udce9.npy", "a" * 20_000], ids=len)
def test_any_text_will_do_as_a_name_or_a_message(there, text):
    error = there.options(name=text).submit(fail, ValueError(text)).exception()
    assert (type(error), error.args) == (ValueError, (text,))


def test_a_timeout_and_a_limit_count_a_call_once(ex, there):
    with ex.group(limit=1) as group:
        timed = group.options(device="cluster", timeout=PATIENCE)
        assert list(timed.map(abs, [-1, -2])) == [1, 2]
    late = there.options(timeout=0.001, after=runnext.Future()).submit(abs, -1)
    assert type(late.exception(PATIENCE)) is TimeoutError


def test_a_trace_has_each_call_once_on_the_clusters_track(ex, there):
    with ex.trace() as trace:
        assert list(there.map(abs, [-1, -2])) == [1, 2]
    assert trace.summary().by_op["abs"].calls == 2
    assert "cluster compute" in trace.summary().utilisation


def test_keywords_and_containers_mean_nothing_to_dask(there):
    given = {"key": 1, "workers": 2, "pure": (len, "ab"), "retries": [{"a": (1,)}]}
    assert there.submit(dict, **given).result() == given


def test_a_result_stays_there_until_the_host_wants_it(ex, there):
    first = there.submit(np.ones, 1000)
    second = there.submit(lambda a, b: a + b if a is b else None, first, b=first)
    last = there.submit(np.sum, second)
    ex.options(after=[last]).submit(int).result()
    assert concurrent.futures.wait([first, second, last]).not_done == set()
    assert (last.done(), last.exception(), receives(ex)) == (True, None, 0)
    assert last.result() is last.result()
    assert (last.result(), receives(ex)) == (2000, 1)


def test_every_way_to_the_host_gives_the_value(ex, there):
    def fresh():
        return there.submit(np.negative, X)

    async def awaited():
        return await fresh()

    async def wrapped():
        return await asyncio.wrap_future(fresh())

    called = runnext.Future()
    fresh().add_done_callback(lambda future: called.set_result(future.result(0)))
    with runnext.Executor(1, devices=["sim:0"]) as other:
        values = [
            ex.submit(np.copy, fresh()).result(),
            ex.submit(lambda x: x, x=fresh()).result(),
            ex.submit(lambda: fresh().result()).result(),
            ex.submit(awaited).result(),
            ex.gather([fresh()]).result()[0],
            asyncio.run(awaited()),
            asyncio.run(wrapped()),
            trio.run(awaited),
            called.result(PATIENCE),
            next(concurrent.futures.as_completed([fresh()])).result(),
            other.options(device="sim:0").submit(np.copy, fresh()).result().get(),
            other.tensor(fresh()),
            ex.tensor(fresh(), copy=False),
        ]
    assert_same(values, [-X] * len(values))


def test_a_result_comes_home_after_shutdown(ex, there):
    future = there.submit(np.negative, X)
    ex.shutdown()
    assert future.done()
    assert_same(future.result(), -X)
    with pytest.raises(RuntimeError, match="after shutdown"):
        there.submit(int)


def test_every_kind_of_argument(ex, client, put, there):
    arguments = [X, put(X) + 0, ex.tensor(X), ex.submit(np.copy, X), there.submit(np.copy, X)]
    arguments += [client.submit(np.copy, X), ex.tensor(np.tile(X, 3))[:, :6]]
    total = there.submit(lambda *xs, scale: sum(xs) * scale, *arguments, scale=put(X)[0, 2])
    assert_same(total.result(), 14 * X)
    assert there.submit(lambda x: x.tolist(), put(np.array(["a", "b"]))).result() == ["a", "b"]


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_arguments(ex, put, there, tmp_path, kind):
    array = awkward(kind, tmp_path)
    for argument in (array, put(array, copy=False)):
        future = there.submit(lambda x: np.asarray(x + 1), argument)
        assert_same(future.result(), np.asarray(array + 1))
    assert_same(ex.tensor(there.submit(lambda x: x, array)) + 1, np.asarray(array) + 1)


def test_what_cannot_go_there_is_refused(client, there):
    async def main():
        pass

    with pytest.raises(TypeError, match="async function cannot run on the cluster"):
        there.submit(main)
    with pytest.raises(TypeError, match="order host memory"):
        there.submit(len, runnext.writes(X))
    with connect(client.cluster) as other, pytest.raises(ValueError, match="this device's client"):
        there.submit(abs, other.submit(int))


def test_a_function_cannot_change_what_others_read(put, there):
    made, tensor = there.submit(np.zeros, 3), put(np.zeros(3))
    for argument in (made, np.zeros(3)):
        with pytest.raises(ValueError, match="wrote to its argument 1"):
            there.submit(lambda x: np.add(x, 1, out=x), argument).result()
    with pytest.raises(ValueError, match="wrote to its argument 'x'"):
        there.submit(lambda x: x["rows"][0].fill(1), x={"rows": [np.zeros(3)]}).result()
    assert_same(there.submit(np.add, made, runnext.reads(tensor)).result(), np.zeros(3))
    with pytest.raises(ValueError, match="read-only"):
        there.submit(lambda x: x.fill(1), tensor).result()


def test_a_tensor_argument_is_read_as_of_the_submit(put, there):
    tensor, signal = put(X), runnext.Future()
    future = there.submit(lambda x, _: x[1:], tensor, signal)
    tensor += 1
    signal.set_result(None)
    assert_same([tensor, future.result()], [X + 1, X[1:]])


@pytest.mark.parametrize("spec", [None, runnext.TensorSpec((6, 4), "f4")])
def test_a_result_becomes_a_tensor_without_leaving(ex, cluster_device, there, spec):
    tensor = ex.tensor(there.submit(lambda x: (x + 1).T, X), dtype="f4", spec=spec)
    doubled = tensor * 2
    doubled.event.wait()
    assert doubled.device == cluster_device
    assert receives(ex) == (spec is None)  # its layout
    assert_same([doubled, tensor], [(2 * X.T + 2).astype("f4"), (X.T + 1).astype("f4")])


@pytest.mark.parametrize(
    ("fn", "spec", "error", "message"),
    [
        (lambda: 1 / 0, None, ZeroDivisionError, "division"),
        (lambda: [None], None, TypeError, "plain data"),
        (lambda: np.ones(2), runnext.TensorSpec(3, float), ValueError, r"\(3,\)"),
    ],
)
def test_a_result_that_makes_no_tensor(ex, there, fn, spec, error, message):
    with pytest.raises(error, match=message):
        ex.tensor(there.submit(fn), spec=spec).numpy()


def test_an_error_says_where_it_came_from_and_fails_its_dependants(ex, there, tmp_path):
    def divide(x):
        return x / 0

    failing = there.submit(divide, 1)
    dependants = [there.submit(lambda _: (tmp_path / "ran").touch(), failing)]
    dependants.append(ex.submit(abs, failing))
    with pytest.raises(ZeroDivisionError) as raised:
        failing.result()
    assert [future.exception() for future in dependants] == [raised.value] * 2
    remote, local = raised.value.__notes__
    assert "in divide\n" in remote
    assert f"divide', submitted at {__file__}" in local
    assert not (tmp_path / "ran").exists()


def test_the_error_of_dasks_own_future_keeps_its_type(client, there):
    assert type(there.submit(abs, client.submit(int, "x")).exception()) is ValueError


def test_awkward_errors_keep_their_type(there):
    class TwoPartError(Exception):
        def __init__(self, what, code):
            super().__init__(f"{what} gave {code}")
            self.code = code

    class WordyError(Exception):
        def __init__(self, what):
            super().__init__(f"{what} failed")

    def error_of(make):
        return there.submit(lambda: fail(make())).exception()

    error = error_of(lambda: TwoPartError("it", 7))
    assert (type(error), str(error), error.code) == (TwoPartError, "it gave 7", 7)
    assert str(error_of(lambda: WordyError("it"))) == "it failed"
    assert type(error_of(lambda: KeyError(threading.Lock()))) is KeyError
    assert error_of(lambda: SystemExit(3)).code == 3
    assert error_of(lambda: FileNotFoundError(2, "gone", "x")).filename == "x"
    assert type(error_of(CancelledError)) is CancelledError
    assert type(error_of(StopIteration).__cause__) is StopIteration


def test_what_cannot_be_pickled_is_named(there):
    lock = threading.Lock()
    for future in (there.submit(lambda: lock), there.submit(id, lock)):
        with pytest.raises(TypeError, match=r"or one of its arguments cannot be pickled.*lock"):
            future.result()
    with pytest.raises(TypeError, match="the result of 'make' cannot be pickled"):
        there.options(name="make").submit(lambda: threading.Lock()).result()


def test_what_cannot_be_unpickled_is_named(there):
    class Brittle:
        def __reduce__(self):
            return int, ("x",)

    assert "unpickling a function" in there.submit(id, Brittle()).exception().__notes__[0]
    made = there.submit(Brittle)
    with pytest.raises(ValueError, match="unpickling the result of") as raised:
        made.result()
    assert made.exception() is raised.value


def test_waiting_calls_hold_no_thread_and_a_wait_can_time_out(ex, client, there, tmp_path):
    with cluster_held(client, tmp_path):
        futures = [there.submit(abs, -number) for number in range(30)]
        until(lambda: ex.stats().devices["cluster"].launches == 30)
        assert not ex._scheduler.pool.suspended
        with pytest.raises(TimeoutError):
            futures[0].result(0.01)
    assert ex.gather(futures).result() == list(range(30))


def test_a_callback_may_wait_for_the_cluster(there):
    seen = runnext.Future()
    failing = there.submit(int, "x")
    failing.add_done_callback(lambda _: seen.set_result(there.submit(abs, -1).result()))
    assert seen.result(PATIENCE) == 1
    assert isinstance(failing.exception(), ValueError)


def test_a_cycle_through_the_cluster_is_a_deadlock(ex, there):
    later = runnext.Future()
    task = ex.submit(lambda: later.result().result())
    later.set_result(there.submit(abs, task))
    with pytest.raises(runnext.DeadlockError):
        task.result(PATIENCE)


def test_dropped_futures_are_released(client, there, no_collector):
    start_empty(client)
    future = there.submit(np.ones, 10)
    for _ in range(5):
        future = there.submit(np.negative, future)
    assert future.result().sum() == -10
    until(lambda: list(tasks_of(client).values()).count("memory") == 1)
    failed = there.submit(lambda x: 1 / 0, future)
    assert failed.exception()
    del future
    until_empty(client)


@pytest.mark.parametrize("how", ["future", "group", "shutdown"])
def test_a_cancelled_call_leaves_dasks_queue(ex, client, there, tmp_path, how):
    def is_queued():
        at_workers = client.run(lambda dask_worker: list(dask_worker.state.tasks)).values()
        return any(key.startswith("touch") for key in chain(tasks_of(client), *at_workers))

    with cluster_held(client, tmp_path), ex.group() as group:
        future = group.options(device="cluster", name="touch").submit((tmp_path / "ran").touch)
        dependants = [there.submit(id, future), ex.submit(id, future)]
        until(is_queued)
        cancel = {"future": future.cancel, "group": group.cancel}.get(how)
        cancel() if cancel else ex.shutdown(cancel_futures=True)
        until(lambda: not is_queued() and all(x.cancelled() for x in (future, *dependants)))
    start_empty(client)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(CancelledError):
        future.result()


def test_a_call_cancelled_before_its_inputs_are_ready_is_never_sent(ex, there):
    signal = runnext.Future()
    future = there.submit(abs, signal)
    assert future.cancel()
    signal.set_result(1)
    assert there.submit(abs, signal).result() == 1
    assert ex.stats().devices["cluster"].launches == 1


def test_the_result_of_a_call_cancelled_while_it_runs_is_dropped(client, there, tmp_path):
    start_empty(client)
    gate = Gate(tmp_path)
    future = there.submit(gate, X)
    until(gate.entered)
    assert future.cancel()
    gate.open()
    until_empty(client)


def test_a_group_waits_without_fetching_and_raises_each_error_once(ex):
    with ex.group() as group:
        future = group.options(device="cluster").submit(np.ones, 3)
    assert (future.done(), receives(ex)) == (True, 0)

    def failing_group():
        with ex.group() as group:
            there = group.options(device="cluster")
            there.submit(abs, there.submit(int, "x"))

    with pytest.raises(ExceptionGroup) as raised:
        failing_group()
    assert [type(error) for error in raised.value.exceptions] == [ValueError]
