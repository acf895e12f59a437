"""What a job does, with the extension and without."""

import gc
import random
import signal
import threading
import time
import weakref
from concurrent.futures import CancelledError

import pytest

import runnext
from runnext.core import native
from runnext.core.native import run_job
from runnext.core.native.plain import PlainJob
from support import PATIENCE, fail


@pytest.fixture(params=["native", "plain"])
def make_job(request):
    if request.param == "plain":
        return PlainJob
    if not native.IS_COMPILED:
        pytest.skip("needs the native engine")
    return native.Job


@pytest.mark.parametrize("mode", [{}, {"shuffle": 1}, {"race": 1}], ids=str)
@pytest.mark.parametrize("workers", [1, 5])
def test_each_tile_runs_once_and_after_its_inputs(make_job, workers, mode):
    rng = random.Random(workers)

    def node(index):
        after = tuple(rng.randrange(index) for _ in range(rng.randrange(4) if index else 0))

        def work(tile):
            assert all(len(ran[earlier]) == nodes[earlier][1] for earlier in after)
            ran[index].append(tile)

        return work, rng.choice([1, 1, 7]), after

    with runnext.Executor(workers, **mode) as ex:
        for count in (0, 1, 20, 1500):
            ran, nodes = [[] for _ in range(count)], [node(index) for index in range(count)]
            if count == 20:
                ex.submit(run_job, ex._scheduler, make_job(nodes)).result()
            else:
                run_job(ex._scheduler, make_job(nodes))
            assert [sorted(tiles) for tiles in ran] == [[*range(node[1])] for node in nodes]


def test_a_job_runs_after_shutdown_and_only_once(make_job, ex):
    ex.shutdown()
    ran = []
    job = make_job([(ran.append, 3, ())])
    run_job(ex._scheduler, job)
    job.cancel()
    run_job(ex._scheduler, job)
    assert (ran, ex.stats().peak_threads) == ([0, 1, 2], 0)


@pytest.mark.parametrize("error", [ZeroDivisionError(), SystemExit()], ids=repr)
def test_the_first_failure_skips_the_rest_and_reaches_every_caller(make_job, single, error):
    ran = []

    def work(tile):
        ran.append(tile)
        if tile == 1:
            raise error

    job = make_job([(work, 5, ()), (ran.append, 1, (0,))])
    for _ in range(2):
        with pytest.raises(type(error)) as raised:
            run_job(single._scheduler, job)
        assert raised.value is error
        job.cancel()
    assert ran == [0, 1]


def test_cancelling_skips_the_tiles_that_have_not_begun(make_job, single):
    ran = []
    job = make_job([(lambda tile: (ran.append(tile), job.cancel()), 2**31, ()), (fail, 1, (0,))])
    unbegun = make_job([(ran.append, 1, ())])
    unbegun.cancel()
    for each in (job, unbegun):
        with pytest.raises(CancelledError):
            run_job(single._scheduler, each)
    assert ran == [0]


@pytest.mark.parametrize("where", ["same thread", "task"])
def test_ctrl_c_in_a_callable_leaves_the_job_to_be_finished(make_job, single, ctrl_c, where):
    ran, signals = [], [signal.SIGINT]

    def work(tile):
        if tile == 2 and signals:
            signal.raise_signal(signals.pop())
        ran.append(tile)

    job = make_job([(work, 4, ()), (work, 1, (0,))])
    with pytest.raises(KeyboardInterrupt):
        run_job(single._scheduler, job)
    assert ran == [0, 1]
    if where == "task":
        single.submit(run_job, single._scheduler, job).result()
    else:
        run_job(single._scheduler, job)
    assert ran == [0, 1, 2, 3, 0]


def test_a_tile_may_run_a_job(make_job, ex):
    ran = []

    def outer(tile):
        run_job(ex._scheduler, make_job([(lambda inner: ran.append((tile, inner)), 4, ())]))

    run_job(ex._scheduler, make_job([(outer, 4, ())]))
    assert sorted(ran) == [(tile, inner) for tile in range(4) for inner in range(4)]


def test_a_second_caller_waits_for_the_tile_in_progress(make_job, ex):
    is_inside, ran = threading.Event(), []

    def work(tile):
        is_inside.set()
        for _ in range(200):
            time.sleep(0)  # lets the other caller run
        ran.append(tile)

    job = make_job([(work, 1, ())])
    ex.submit(run_job, ex._scheduler, job)
    assert is_inside.wait(PATIENCE)
    run_job(ex._scheduler, job)
    assert ran == [0]


def test_a_timed_job_charges_each_node_for_its_own_tiles(make_job, single):
    nodes = [(lambda tile: time.sleep(0.002), 3, ()), (fail, 1, (0,)), (int, 1, (1,))]
    timed, untimed = make_job(nodes, timed=True), make_job(nodes)
    for job in (timed, untimed):
        with pytest.raises(TypeError):
            run_job(single._scheduler, job)
    slept, _, skipped = timed.seconds()
    assert (slept >= 0.006, skipped) == (True, 0)
    assert untimed.seconds() == [0, 0, 0]


def test_a_job_keeps_its_works_alive_and_is_collected_with_them(make_job, ex, no_collector):
    class Work:
        def __call__(self, tile):
            pass

    job = make_job([(work := Work(), 2, ())])
    work.job, watched = job, weakref.ref(work)
    del work
    gc.collect()
    run_job(ex._scheduler, job)
    assert watched() is not None
    del job
    gc.collect()
    assert watched() is None


def test_a_failed_job_is_no_cycle(make_job, ex, no_collector):
    def run():
        watched = weakref.ref(work := lambda tile: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_job(ex._scheduler, make_job([(work, 1, ())]))
        del work
        return watched

    assert run()() is None


@pytest.mark.parametrize(
    ("node", "error"),
    [
        ((int, 0, ()), ValueError),
        ((int, 1, (1,)), ValueError),
        ((int, 1, (-1,)), ValueError),
        ((int, 1.0, ()), TypeError),
        ((int, 1, ("0",)), TypeError),
        ((int, 1, [0]), TypeError),
        ((int, 1), TypeError),
        ((None, 1, ()), TypeError),
    ],
)
def test_a_bad_node_is_refused(make_job, node, error):
    with pytest.raises(error):
        make_job([(int, 1, ()), node])
