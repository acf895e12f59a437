"""joblib and scikit-learn on the backend "runnext"."""

import contextvars
import gc
import itertools
import multiprocessing
import threading
import time
import weakref
from concurrent.futures import CancelledError

import numpy as np
import pytest
from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from threadpoolctl import ThreadpoolController

import runnext
import runnext.joblib
from support import PATIENCE, fail, interrupted_in, run_child, until

RETURN_AS = ["list", "generator", "generator_unordered"]


@pytest.fixture(autouse=True)
def _backend(ex, monkeypatch):
    """joblib sleeps only to poll, which would hold a worker."""

    class NoSleep:
        time = staticmethod(time.time)

    monkeypatch.setattr("joblib.parallel.time", NoSleep)
    runnext.set_default_executor(ex)
    with parallel_config(backend="runnext"):
        yield
    runnext.set_default_executor(None)


@pytest.fixture
def gate():
    """Calls wait for it, and it opens as the test ends."""
    event = threading.Event()
    yield event
    event.set()


def calls(function, values):
    return (delayed(function)(value) for value in values)


@pytest.mark.parametrize("return_as", RETURN_AS)
@pytest.mark.parametrize("count", [0, 1, 200])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 7}, {"pre_dispatch": "all"}, {"pre_dispatch": 1}, {"n_jobs": 1000}],
    ids=str,
)
@pytest.mark.usefixtures("eager_switching")
def test_each_call_runs_once_as_a_task(ex, return_as, count, options):
    results = list(Parallel(return_as=return_as, **options)(calls(str, range(count))))
    if return_as == "generator_unordered":
        results.sort(key=int)
    assert results == [str(number) for number in range(count)]
    if "batch_size" not in options:
        until(lambda: ex.stats().tasks_run == count)


def test_n_jobs_counts_the_executors_workers():
    with runnext.Executor(5) as five, parallel_config(backend="runnext", executor=five):
        assert [effective_n_jobs(n) for n in (None, -1, -2, -9, 3, 8)] == [5, 5, 4, 1, 3, 8]
        with pytest.raises(ValueError, match="n_jobs must not be 0"):
            Parallel(n_jobs=0)([])
        nested = Parallel()(calls(effective_n_jobs, [None, -1]))
        assert nested == [1, 5]
    with pytest.raises(TypeError, match="executor must be"):
        parallel_config(backend="runnext", executor=4)


def test_one_job_runs_on_the_callers_thread():
    assert Parallel(n_jobs=1)([delayed(threading.get_ident)()]) == [threading.get_ident()]


def test_n_jobs_bounds_the_calls_that_run(gate):
    started = []

    def hold(number):
        started.append(number)
        gate.wait(PATIENCE)

    with runnext.Executor(4) as four, parallel_config(backend="runnext", executor=four):
        results = Parallel(2, return_as="generator", pre_dispatch="all")(calls(hold, range(9)))
        until(lambda: len(started) == 2)
        four.submit(int).result()
        assert (sorted(started), four.stats().global_queue_length) == ([0, 1], 0)
        gate.set()
        assert len(list(results)) == 9


def test_a_slow_first_call_does_not_hold_up_the_others(gate):
    def work(number):
        return gate.wait(PATIENCE) if number == 0 else number == 30 and gate.set()

    assert Parallel()(calls(work, range(31)))[0] is True


def test_unordered_results_come_as_they_finish(gate):
    jobs = [delayed(gate.wait)(PATIENCE), delayed(str)("second")]
    results = Parallel(return_as="generator_unordered")(jobs)
    assert next(results) == "second"
    gate.set()
    assert list(results) == [True]


@pytest.mark.parametrize("return_as", RETURN_AS)
def test_nested_calls_take_a_thread_for_each_level_and_worker(ex, return_as):
    def leaves(depth):
        return (
            sum(Parallel(-1, return_as=return_as)(calls(leaves, [depth - 1] * 5))) if depth else 1
        )

    before = {thread.name for thread in threading.enumerate()}
    assert leaves(3) == 125
    until(lambda: ex.stats().tasks_run == 5 + 25 + 125)
    # Two calls of the top level wait, two of the next for each of those, and two leaves run.
    assert ex.stats().peak_threads <= 2 + 4 + 2
    new = {thread.name for thread in threading.enumerate()} - before
    assert all(name.startswith("runnext") for name in new)


def test_nested_calls_finish_on_one_worker(single):
    def leaves(depth):
        return sum(Parallel(3)(calls(leaves, [depth - 1] * 3))) if depth else 1

    with parallel_config(backend="runnext", executor=single):
        assert leaves(4) == 81


def test_generators_feed_each_other_and_the_input_is_read_by_the_caller():
    readers = set()

    def numbers():
        for number in range(40):
            readers.add(threading.get_ident())
            yield -number

    first = Parallel(return_as="generator")(calls(abs, numbers()))
    assert Parallel()(calls(float, first)) == list(range(40))
    assert readers == {threading.get_ident()}


def test_closing_one_generator_leaves_another_alone():
    endless = Parallel(return_as="generator")(calls(abs, itertools.count()))
    other = Parallel(return_as="generator")(calls(abs, range(20)))
    assert next(endless) == 0
    with pytest.warns(UserWarning, match="cancelled"):
        endless.close()
    assert list(other) == list(range(20))


def test_a_generator_that_outlives_its_block_does_not_end_early_in_silence():
    with Parallel(return_as="generator") as parallel:
        results = parallel(calls(abs, range(20)))
    with pytest.raises(RuntimeError, match="aborted"):
        list(results)


@pytest.mark.parametrize("return_as", RETURN_AS)
@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt, TimeoutError])
def test_an_error_is_raised_at_once_and_no_further_call_starts(ex, gate, return_as, kind):
    ran, is_held = [], threading.Event()

    def hold():
        is_held.set()
        gate.wait(PATIENCE)
        ran.append("held")

    def stumble():
        is_held.wait(PATIENCE)
        raise kind("mine")

    jobs = [delayed(hold)(), delayed(stumble)(), *calls(ran.append, range(9))]
    with pytest.raises(kind, match="mine") as caught:
        list(Parallel(return_as=return_as)(jobs))
    assert (ran, caught.traceback[-1].name) == ([], "stumble")
    gate.set()
    ex.shutdown()
    assert ran == ["held"]


@pytest.mark.parametrize("good", [0, 2, 30])
def test_an_error_of_the_input_is_raised(good):
    values = (1 / (good - number) for number in itertools.count())
    with pytest.raises(ZeroDivisionError):
        Parallel()(calls(abs, values))


@pytest.mark.parametrize("return_as", RETURN_AS)
def test_a_timeout_and_then_another_call(gate, return_as):
    with Parallel(return_as=return_as, timeout=0.01) as parallel:
        with pytest.raises(multiprocessing.TimeoutError):
            list(parallel([delayed(gate.wait)(PATIENCE)]))
        parallel.timeout = None
        results = parallel(calls(abs, [7] * 9))
        gate.set()
        assert list(results) == [7] * 9


def test_a_call_after_an_error_gets_none_of_the_earlier_input():
    def jobs():
        yield delayed(abs)(1)
        yield delayed(fail)(KeyError())  # which joblib reads ahead, with the next two
        yield from calls(abs, [2, 3])

    with Parallel(3, pre_dispatch=1) as parallel:
        with pytest.raises(KeyError):
            parallel(jobs())
        assert parallel(calls(abs, [7, 8])) == [7, 8]


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_starts_no_further_call(ex, gate):
    started = []

    def hold(number):
        started.append(number)
        gate.wait(PATIENCE)

    with interrupted_in(runnext.joblib._Call.wait_for, lambda: len(started) == 2):
        Parallel()(calls(hold, range(9)))
    gate.set()
    ex.shutdown()
    assert sorted(started) == [0, 1]


def test_an_error_that_a_member_catches_leaves_its_group_alone(ex):
    def member():
        with pytest.raises(KeyError):
            Parallel(2, backend="runnext")(calls(fail, [KeyError()]))
        return Parallel(2, backend="runnext")(calls(abs, [-1]))

    with ex.group() as group:
        future = group.submit(member)
    assert future.result() == [1]


def test_cancelling_a_group_ends_its_members_call(ex):
    def member():
        Parallel(2, backend="runnext")(delayed(group.cancel)() for _ in itertools.count())

    with ex.group() as group:
        future = group.submit(member)
    with pytest.raises(CancelledError):
        future.result()


def test_calls_share_memory_and_start_from_the_callers_context():
    variable, seen = contextvars.ContextVar("variable"), []

    def look(number):
        seen.append((variable.get(), threading.current_thread().name[:7]))
        variable.set(number)

    variable.set("caller's")
    Parallel(require="sharedmem", pre_dispatch="all")(calls(look, range(20)))
    assert seen == [("caller's", "runnext")] * 20


def test_a_future_among_the_arguments_stays_a_future():
    future = runnext.Future()
    assert Parallel()(calls(id, [future])) == [id(future)]


def test_a_finished_call_keeps_no_argument_or_result():
    with Parallel() as parallel:
        arrays = [np.ones(1), np.ones(1)]
        arrays += parallel(calls(np.negative, arrays))
        references = [*map(weakref.ref, arrays)]
        del arrays
        until(lambda: all(reference() is None for reference in references))


def test_a_failed_call_keeps_no_input_that_it_had_read_ahead():
    parallel, unused = Parallel(3, pre_dispatch=1), np.ones(1)
    reference = weakref.ref(unused)
    jobs = [delayed(abs)(1), delayed(fail)(KeyError()), delayed(len)(unused)]
    with pytest.raises(KeyError):
        parallel(jobs.pop(0) for _ in range(3))
    del unused
    gc.collect()
    assert reference() is None


def test_a_trace_names_the_users_function(ex):
    with ex.trace() as trace:
        Parallel()(calls(sorted, ["ba", "dc"]))
    assert trace.summary().by_op["sorted"].calls == 2


def test_it_runs_under_explore():
    def program(executor):
        assert Parallel(2, backend="runnext")(calls(abs, range(-4, 0))) == [4, 3, 2, 1]

    runnext.explore(program, runs=5)


# scikit-learn changes the process's warning filters in every call, on whichever thread.
@pytest.mark.filterwarnings("ignore")
def test_a_grid_search_over_a_forest(ex):
    import sklearn
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.model_selection import GridSearchCV

    x = np.random.default_rng(0).random((60, 4))

    def score(forest, x, y):
        assert sklearn.get_config()["working_memory"] == 77
        return forest.score(x, y)

    def scores(n_jobs):
        forest = RandomForestRegressor(6, n_jobs=n_jobs, random_state=0)
        grid = {"max_depth": [2, 4]}
        search = GridSearchCV(forest, grid, cv=3, n_jobs=n_jobs, scoring=score, error_score="raise")
        with sklearn.config_context(working_memory=77):
            return search.fit(x, x.sum(axis=1)).cv_results_["mean_test_score"]

    np.testing.assert_allclose(scores(-1), scores(1), rtol=1e-12)
    # Six fits, which each grow six trees and predict with them, and the trees of the last fit.
    until(lambda: ex.stats().tasks_run == 6 + 6 * 12 + 6)
    assert ex.stats().peak_threads <= 2 + 2


def test_calls_share_the_callers_openmp_threads(ex):
    import sklearn.cluster  # noqa: F401  (loads OpenMP)

    openmp = ThreadpoolController().select(user_api="openmp")

    def threads(_=None):
        return openmp.info()[0]["num_threads"]

    def nested(_):
        return Parallel(2)(calls(threads, range(2)))

    usual = ex.submit(threads).result()
    with openmp.limit(limits=12):
        assert Parallel()(calls(threads, range(4))) == [6] * 4
        assert Parallel()(calls(nested, range(2))) == [[3, 3]] * 2
    assert set(ex.map(threads, range(8))) == {usual}


def test_only_this_module_imports_joblib_and_it_starts_no_thread():
    child = run_child("""
        import sys, threading, runnext
        print("joblib" in sys.modules)
        import runnext.joblib
        print(threading.active_count())
    """)
    assert (child.stdout, child.stderr) == ("False\n1\n", "")
