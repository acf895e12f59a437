"""Long maps, whose calls share tasks. They must behave as if each had its own."""

import asyncio
import concurrent.futures as cf
import contextvars
import decimal
import inspect
import itertools
import os
import threading
import weakref
from concurrent.futures.thread import BrokenThreadPool
from contextlib import suppress

import numpy as np
import pytest

import runnext
import support
from runnext.core import batch, mapping
from runnext.core.current import current
from runnext.core.submitter import Submitter
from runnext_devices.sync.platform import SYSTEM, Platform
from support import (
    PATIENCE,
    executor,
    make_cheap,
    run_child,
    until,
    until_cancelled,
    workers_held,
)

pytestmark = pytest.mark.exact_order  # shuffling and race mode give each call a task

CALLS = range(200)


@pytest.fixture(params=["in stretches", "one by one"])
def pace(request, monkeypatch):
    """Every function counts as cheap and no stretch runs out of time, or none counts as cheap."""
    is_cheap = request.param == "in stretches"
    monkeypatch.setattr(mapping, "_pays_to_batch", lambda *_: True)
    monkeypatch.setattr(mapping, "has_short_calls", lambda *_: True)
    monkeypatch.setattr(batch, "STRETCH_SECONDS", PATIENCE if is_cheap else -1.0)
    for name in ("COSTLY_SECONDS_WITH_GIL", "COSTLY_SECONDS_WITHOUT_GIL"):
        monkeypatch.setattr(f"runnext.core.scheduler.{name}", PATIENCE if is_cheap else -1.0)


@pytest.fixture
def one(pace, single):
    return single


@pytest.fixture
def two(pace, ex):
    return ex


class Value:
    pass


def cells_for(ex, start):
    with workers_held(ex):
        start()
        return len(ex._scheduler.pool.global_queue)


@pytest.mark.parametrize(
    "inputs",
    [[CALLS], [[*CALLS]], [np.arange(200)], [itertools.repeat(0), CALLS], [CALLS, range(10**30)]],
)
def test_a_long_map_queues_one_task_for_each_worker(ex, inputs):
    assert cells_for(ex, lambda: ex.map(slice, *inputs)) == 2


def test_a_cheap_function_s_calls_share_tasks(single, monkeypatch):
    monkeypatch.setattr(batch, "STRETCH_SECONDS", PATIENCE)
    find_task = make_cheap(single, lambda _: current.runner.task)
    results = single.map(find_task, CALLS)
    single.shutdown()
    assert len(set(results)) == 1


def test_a_slow_call_ends_its_stretch(single, monkeypatch):
    monkeypatch.setattr(batch, "STRETCH_SECONDS", -1.0)
    find_task = make_cheap(single, lambda _: current.runner.task)
    results = single.map(find_task, CALLS)
    single.shutdown()
    assert len(set(results)) == len(CALLS)


def test_a_stretch_teaches_the_cost_of_one_call():
    platform, now = Platform(), [0.0]
    platform.clock = lambda: now[0]

    def call(_):
        now[0] += 5e-6

    with executor(1, platform=platform) as ex:
        ex.map(make_cheap(ex, call), CALLS)
    assert ex._scheduler.costs.of(call).last_seconds == pytest.approx(5e-6)


def test_a_function_that_is_known_to_be_slow_has_a_task_for_each_call(single):
    cost = single._scheduler.costs.of(abs)
    cost.seconds = cost.last_seconds = 1.0
    assert cells_for(single, lambda: single.map(abs, CALLS)) == len(CALLS)


@pytest.mark.parametrize("length", [40, 41, 64, 65, 150, 192])
def test_results_are_in_order_across_batches(two, monkeypatch, length):
    monkeypatch.setattr(mapping, "MAX_CALLS", 64)
    assert list(two.map(str, range(length))) == [*map(str, range(length))]
    assert list(two.map(pow, range(length), itertools.repeat(2))) == [n**2 for n in range(length)]
    assert list(two.map(len, [(1, 2)] * length)) == [2] * length
    assert two.stats().tasks_run == 3 * length


def test_calls_start_in_order_between_the_tasks_around_them(one):
    ran = []
    with workers_held(one):
        one.submit(ran.append, "before")
        one.map(ran.append, CALLS)
        one.submit(ran.append, "after")
    one.shutdown()
    assert ran == ["before", *CALLS, "after"]


def test_calls_can_meet_in_pairs(two):
    barriers = [threading.Barrier(2, timeout=PATIENCE) for _ in range(100)]
    assert sum(two.map(lambda n: barriers[n // 2].wait(), CALLS)) == 100


@pytest.mark.parametrize("waiter", [0, 100])
def test_a_call_can_block_until_all_the_others_have_run(two, waiter):
    ran = []

    def call(n):
        ran.append(n)
        if n == waiter:
            until(lambda: len(ran) == len(CALLS))

    assert len(list(two.map(call, CALLS))) == len(CALLS)


def test_a_call_can_wait_for_the_last_on_one_worker(one):
    last = runnext.Future()

    def call(n):
        if n == CALLS[-1]:
            last.set_result("last")
        return last.result() if n == 5 else n

    assert list(one.map(call, CALLS)) == [*range(5), "last", *CALLS[6:]]
    assert one.stats().tasks_run == len(CALLS)


def test_a_result_can_be_read_while_the_next_call_blocks(one):
    release = threading.Event()
    results = one.map(lambda n: release.wait(PATIENCE) if n == 6 else n, CALLS)
    assert list(itertools.islice(results, 6)) == [*range(6)]
    release.set()
    assert next(results) is True


def test_a_task_that_can_resume_goes_before_the_next_call(one):
    gate, ran = runnext.Future(), []
    one.submit(lambda: ran.append(gate.result()))
    until(lambda: one._scheduler.pool.suspended and one._scheduler.pool.idle)
    one._scheduler.picker._next_fair_turn = float("inf")
    one.map(lambda n: gate.set_result("resumed") if n == 5 else ran.append(n), CALLS)
    one.shutdown()
    assert ran[4:7] == [4, "resumed", 6]


def test_a_task_that_a_call_submits_goes_before_the_next_call(one):
    ran = []
    one.map(lambda n: one.submit(ran.append, "child") if n == 5 else ran.append(n), CALLS)
    one.shutdown()
    assert ran[4:7] == [4, "child", 6]


def test_a_call_may_leave_a_blocking_block_open(one):
    def blocked():
        with runnext.blocking():
            yield

    def call(n):
        has_worker = current.runner.worker is not None
        if n == 5:
            next(generator)
        return has_worker

    generator = blocked()
    assert all(one.map(call, CALLS))


def test_a_task_that_reads_a_map_gets_its_worker_back_after_each_call(one):
    ran = []

    def parent():
        one._scheduler.picker._next_fair_turn = float("inf")
        return [len(ran) for _ in one.map(ran.append, CALLS)]

    assert one.submit(parent).result() == [n + 1 for n in CALLS]


def test_a_call_that_waits_for_its_reader_is_a_deadlock(one):
    def reader():
        return list(one.map(lambda n: futures[0].result() if n == 5 else n, CALLS))

    with workers_held(one):
        futures = [one.submit(reader)]
    with pytest.raises(runnext.DeadlockError, match="reader"):
        futures[0].result(PATIENCE)


@pytest.mark.parametrize("name", [None, "load"])
def test_an_error_comes_in_its_place_with_its_note(two, name):
    line = inspect.currentframe().f_lineno + 1
    results = two.options(name=name).map(int, ["1"] * 100 + ["x"] + ["1"] * 100)
    assert list(itertools.islice(results, 100)) == [1] * 100
    with pytest.raises(ValueError, match="invalid literal") as caught:
        next(results)
    note = f"raised by the task {name or 'int'!r}, submitted at {__file__}:{line}"
    assert caught.value.__notes__ == [note]


def test_stop_iteration_does_not_end_a_map_quietly(two):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(two.map(next, [iter(range(100))] * 200))


@pytest.mark.parametrize(("reads", "logged"), [(0, 3), (1, 3), (51, 0)])
def test_unread_errors_are_logged_unless_one_was_raised(one, caplog, no_collector, reads, logged):
    results = one.map(int, ("1" * 50 + "x") * 3)
    one.shutdown()
    with suppress(ValueError):
        list(itertools.islice(results, reads))
    del results
    assert len(caplog.records) == logged
    assert one.stats().failures == 3


def test_each_call_has_its_own_copy_of_the_context(pace):
    inherited, initial = contextvars.ContextVar("inherited"), contextvars.ContextVar("initial")

    def call(n):
        seen = inherited.get(), initial.get(), decimal.getcontext().prec
        inherited.set(n)
        initial.set(n)
        decimal.getcontext().prec = 3
        return seen

    inherited.set("at the call")
    with runnext.Executor(1, initializer=initial.set, initargs=["initial"]) as ex:
        with workers_held(ex), decimal.localcontext(prec=12) as context:
            results = ex.map(call, CALLS)
            inherited.set("later")
            context.prec = 20
        assert set(results) == {("at the call", "initial", 12)}


def test_a_call_that_returns_a_coroutine_runs_it_in_its_own_context(two):
    variable = contextvars.ContextVar("variable")

    async def later():
        await asyncio.sleep(0)
        return await two.submit(abs, -variable.get())

    def call(n):
        variable.set(n)
        return n if n % 7 else later()

    assert list(two.map(call, CALLS)) == [*CALLS]


def test_dependencies_among_the_items_arrive_as_values(two):
    gate, array = runnext.Future(), np.zeros(1)
    results = two.map(abs, [*CALLS, gate]), two.map(max, CALLS, [*CALLS[1:], gate])
    gate.set_result(-999)
    assert [[*each][-1] for each in results] == [999, CALLS[-1]]
    list(two.map(lambda x: x.__iadd__(1), [runnext.writes(array)] * 200))
    assert array == 200


def test_a_generator_may_wait_for_the_call_before(two):
    ran = []

    def inputs():
        for n in range(50):
            yield n
            until(lambda n=n: n in ran)

    assert len(list(two.map(ran.append, inputs()))) == 50


def test_after_holds_every_call(one):
    gate, ran = runnext.Future(), []
    results = one.options(after=gate).map(ran.append, CALLS)
    assert one.submit(len, ran).result() == 0
    gate.set_result(None)
    assert len(list(results)) == len(CALLS)


def test_a_subclass_s_submit_sees_every_call():
    class Doubling(runnext.Executor):
        def submit(self, fn, n):
            return super().submit(fn, 2 * n)

    with Doubling(1) as ex:
        assert list(ex.map(abs, CALLS)) == [2 * n for n in CALLS]


def test_a_submit_that_is_patched_in_sees_every_call(one, monkeypatch):
    def submit(self, fn, n):
        return original(self, fn, 2 * n)

    original = Submitter.submit
    submit.__code__ = submit.__code__.replace(co_qualname=original.__code__.co_qualname)
    monkeypatch.setattr(Submitter, "submit", submit)
    assert list(one.map(abs, CALLS)) == [2 * n for n in CALLS]


def test_an_observer_that_comes_late_sees_every_call_start(one):
    class Observer:
        def start(self, task, worker):
            started.append(task._args)

        finish = steal = lambda *_: None

    started = []
    with workers_held(one):
        results = one.map(abs, CALLS)
        one._scheduler.observer = Observer()
    list(results)
    assert started == [(n,) for n in CALLS]


def test_a_progress_bar_counts_calls(two, capsys):
    with two.group(progress=True) as group:
        group.map(abs, CALLS)
    until(lambda: "200/200" in capsys.readouterr().err)


def test_a_timeout_cancels_the_rest(one):
    ran = []
    with workers_held(one), pytest.raises(TimeoutError):
        next(one.map(ran.append, CALLS, timeout=0.002))
    one.shutdown()
    assert not ran
    assert one.stats().cancellations == len(CALLS)


@pytest.mark.parametrize("how", ["close", "group", "shutdown"])
def test_no_call_starts_after_a_cancellation(one, how):
    ran, release = [], threading.Event()

    def call(n):
        ran.append(n)
        return release.wait(PATIENCE) if n == 5 else n

    with one.group() as group:
        results = group.map(call, CALLS)
        assert next(results) == 0
        until(lambda: 5 in ran)
        if how == "shutdown":
            one.shutdown(wait=False, cancel_futures=True)
        else:
            results.close() if how == "close" else group.cancel()
        release.set()
    assert ran == [*range(6)]
    if how != "close":
        assert list(itertools.islice(results, 5)) == [1, 2, 3, 4, True]
        with pytest.raises(cf.CancelledError):
            next(results)
    stats = one.stats()
    assert (stats.tasks_run, stats.cancellations) == (6, len(CALLS) - 6)


def test_a_reader_hears_of_a_cancellation_while_no_worker_is_free(one):
    def cancel():
        until(lambda: any(each.wanted >= 0 for each in [*one._scheduler.batches]))
        group.cancel()

    with workers_held(one), one.group() as group:
        results = group.map(abs, CALLS)
        threading.Thread(target=cancel).start()
        with pytest.raises(cf.CancelledError):
            next(results)


def test_a_group_waits_for_every_call_and_its_children(two):
    ran = []
    with two.group() as group:
        group.map(lambda n: two.submit(ran.append, n), CALLS)
    assert sorted(ran) == [*CALLS]


def test_a_group_s_first_failure_cancels_the_rest(two):
    ran = []

    def call(n):
        ran.append(n)
        if n == 5:
            until(lambda: 6 in ran)
            raise KeyError(n)
        if n == 6:
            until_cancelled()

    with pytest.raises(ExceptionGroup) as caught, two.group() as group:
        group.map(call, CALLS)
    assert caught.value.exceptions[0].args == (5,)
    assert sorted(ran) == [*range(7)]
    stats = two.stats()
    assert (stats.failures, stats.cancellations) == (1, len(CALLS) - 6)


def test_a_closed_map_does_not_hold_up_its_group(two):
    with workers_held(two), two.group() as group, pytest.raises(TimeoutError):
        next(group.map(abs, CALLS, timeout=0))


def test_a_map_is_refused_after_shutdown(two):
    two.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        two.map(abs, CALLS)
    assert two.stats().global_queue_length == 0


def test_a_failing_initializer_fails_the_calls(pace, caplog):
    release = threading.Event()
    with runnext.Executor(1, initializer=lambda: release.wait(PATIENCE) / 0) as ex:
        results = ex.map(abs, CALLS)
        release.set()
        with pytest.raises(BrokenThreadPool):
            next(results)


@pytest.mark.skipif(not SYSTEM.has_gil, reason="the thread that made an object frees it, later")
@pytest.mark.parametrize("is_read", [True, False])
def test_arguments_and_results_go_once_they_are_used(one, no_collector, is_read):
    watches, release = [], threading.Event()

    def call(argument):
        if len(watches) == 20:
            release.wait(PATIENCE)
        watches.extend([weakref.ref(argument), weakref.ref(result := Value())])
        return result

    with workers_held(one):
        results = one.map(call, [Value() for _ in CALLS])
        if not is_read:
            del results
    if is_read:
        assert all(itertools.islice(results, 10))
    until(lambda: len(watches) == 20 and not any(watch() for watch in watches))
    release.set()


@pytest.mark.parametrize("ending", ["unread", "failed", "timed out"])
def test_an_idle_executor_keeps_nothing_of_a_map(two, no_collector, ending):
    def start(value):
        def call(n, argument):
            return value if n != 100 or ending != "failed" else 1 / 0

        with workers_held(two):
            results = two.map(call, CALLS, [value] * 200, timeout=0 if "time" in ending else None)
            with suppress(TimeoutError):
                list(results if ending == "timed out" else ())
        with suppress(ZeroDivisionError):
            list(results if ending == "failed" else ())
        return weakref.ref(value)

    watch = start(Value())
    two.shutdown()
    until(lambda: watch() is None)


def test_queued_calls_are_counted(two):
    with workers_held(two):
        two.map(abs, CALLS)
        assert two.stats().global_queue_length == len(CALLS)
        assert "200 queued" in repr(two)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parent_s_calls():
    child = run_child("""
        import os, threading, warnings, runnext
        warnings.simplefilter("ignore")
        release = threading.Event()
        with runnext.Executor(1) as ex:
            ex.submit(release.wait)
            results = ex.map(abs, range(200))
            if not os.fork():
                try:
                    next(results)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()
            release.set()
            print(sum(results))
    """)
    assert child.stdout == "the task was unfinished when the process forked\n19900\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_child_of_a_call_that_forks_runs_no_more_calls():
    child = run_child("""
        import os, threading, warnings, runnext
        from runnext.core import batch
        warnings.simplefilter("ignore")
        batch.STRETCH_SECONDS, parent = 60, os.getpid()

        def exit_after(thread):
            thread.join()
            os._exit(0)

        def call(n):
            if os.getpid() != parent:
                os._exit(1)
            if n == 100 and os.fork():
                print(os.wait()[1])
            elif n == 100:
                threading.Thread(target=exit_after, args=[threading.current_thread()]).start()

        with runnext.Executor(1) as ex:
            ex._scheduler.costs.of(call).seconds = 0.0
            ex.map(call, range(200))
    """)
    assert child.stdout == "0\n"


def test_blas_is_restored_before_the_last_result_is_announced(pace, monkeypatch):
    held = {}

    def on_done(self, carrier, usual=batch.Batch._on_done):
        held[carrier.index] = current.runner.blas_request is not None
        usual(self, carrier)

    monkeypatch.setattr(batch.Batch, "_on_done", on_done)
    with runnext.Executor(1, blas_threads=1) as ex, workers_held(ex):
        monkeypatch.setattr(batch.Batch, "width", property(lambda _: 2, lambda *_: None))
        ex.map(abs, CALLS)  # the second carrier may find no call
    assert not held[0]


@pytest.mark.slow
@pytest.mark.parametrize("action", ["read", "closed", "grouped"])
def test_ctrl_c_at_each_step_of_a_map_leaves_the_executor_consistent(action):
    source = f"""
        import sys
        import interrupting
        from runnext.core import mapping
        from support import make_cheap, until

        def start(scene, submitter):
            return submitter.map(make_cheap(scene.ex, scene.note), range(5))

        def read(scene):
            assert list(start(scene, scene.ex)) == [*range(5)]

        def closed(scene):
            next(results := start(scene, scene.ex))
            results.close()

        def grouped(scene):
            with scene.ex.group() as group:
                start(scene, group)
                group.cancel()

        def check(scene, usual=interrupting.Scene.check):
            until(lambda: not scene.ex._scheduler.batches)
            usual(scene)

        mapping._CALLS_PER_CARRIER = 0
        interrupting.Scene.check, interrupting.ACTIONS["map"] = check, {action}
        sys.unraisablehook = interrupting.ignore_interrupts
        print(interrupting.everywhere("map"))
    """
    child = run_child(source, cwd=os.path.dirname(support.__file__))
    last_line = child.stdout.splitlines()[-1]
    assert (child.returncode, child.stderr) == (0, ""), last_line
    assert int(last_line) > 50
