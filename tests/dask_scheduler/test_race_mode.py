import dask
import dask.array as da
import numpy as np
import pytest
from dask.diagnostics import Profiler

import runnext
import runnext.dask
from support import fail


def centre(x):
    x -= x.mean()
    return x.max()


def mutating(ex):
    loaded = dask.delayed(np.arange)(10.0)
    return dask.compute(
        dask.delayed(centre)(loaded), dask.delayed(np.sum)(loaded), scheduler=runnext.dask.get
    )


def test_explore_names_a_task_that_changes_its_input():
    with pytest.raises(runnext.RaceError, match=r"'centre' changes its input.*'arange'") as found:
        runnext.explore(mutating, runs=5)
    with pytest.raises(runnext.RaceError, match="'centre' changes its input"):
        runnext.replay(mutating, found.value.token)


@pytest.mark.parametrize("seed", range(3))
def test_one_raced_run_finds_it_in_a_fused_block(seed):
    def scale(block):
        block *= 2
        return block

    x = da.random.default_rng(0).random(8, chunks=4)
    total = x.map_blocks(scale, meta=np.empty(0)).sum() + x.sum()
    with (
        pytest.raises(runnext.RaceError, match="changes its input"),
        runnext.Executor(race=seed) as ex,
    ):
        total.compute(scheduler=runnext.dask.get, executor=ex)


def store(block):
    block -= 1
    return block


@pytest.mark.parametrize(
    "make",
    [
        lambda: dask.delayed(centre)(np.arange(10.0)),
        lambda: da.from_array(np.arange(10.0), chunks=5).map_blocks(store, dtype=float).sum(),
        lambda: da.arange(10.0, chunks=5).persist(scheduler="sync").map_blocks(store, dtype=float),
        lambda: [x := dask.delayed(np.arange)(10.0), dask.delayed(store)(x[:5])],
    ],
)
def test_a_change_to_the_graphs_own_array_or_through_a_view_is_found(make):
    with pytest.raises(runnext.RaceError, match="changes its input"):
        runnext.explore(lambda ex: dask.compute(make(), scheduler=runnext.dask.get), runs=1)


def test_correct_graphs_pass():
    def program(ex):
        x, target = da.random.default_rng(0).random((6, 6), chunks=3), np.zeros((6, 6))
        with dask.config.set(scheduler=runnext.dask.get), Profiler() as profile:
            da.store(x + x.T, target, lock=False)
            alone = dask.delayed(centre)(dask.delayed(np.arange)(10.0)).compute()
            assert alone == 4.5
            np.testing.assert_array_equal(target, target.T)
            assert target.all()
            assert profile.results
            return (x - x.mean(axis=0)).std().compute()

    runnext.explore(program, runs=5)


def test_an_error_is_reported_once():
    def program(ex):
        bad = [dask.delayed(fail)(OSError(index)) for index in range(3)]
        with pytest.raises(OSError, match="0"):
            dask.compute(bad, scheduler=runnext.dask.get)

    runnext.explore(program, runs=10)
