"""Race mode and `memory_limit` together."""

import weakref
from functools import partial

import numpy as np
import pytest

import runnext
from runnext.race.tokens import parse
from runnext_devices.sync.platform import SYSTEM

pytestmark = pytest.mark.filterwarnings("ignore:live results")


def most_alive(ex):
    made, counts = [], []

    def load():
        made.append(weakref.ref(array := np.ones(125_000)))
        counts.append(sum(each() is not None for each in made))
        return array

    total = sum(ex.gather([ex.submit(np.sum, ex.submit(load)) for _ in range(30)]).result())
    assert total == 30 * 125_000
    return max(counts)


@pytest.mark.skipif(not SYSTEM.has_gil, reason="arrays are freed late")
def test_the_limit_holds_in_race_mode():
    def peak(seed, limit):
        with runnext.Executor(2, race=seed, memory_limit=limit) as ex:
            return most_alive(ex)

    assert max(peak(seed, None) for seed in range(6)) > 3 + 2
    assert max(peak(seed, "3MB") for seed in range(6)) <= 3 + 2


def test_a_token_replays_with_the_limit_only_if_its_run_had_it():
    def program(ex):
        ex.submit(int).result()
        raise KeyError(len(ex._scheduler.policies))

    with pytest.raises(runnext.RaceError, match=r"KeyError\W+2") as found:
        runnext.explore(program, memory_limit="1MB")
    earlier = str(parse(found.value.token)._replace(is_limited=False))
    for token, policies in ((found.value.token, 2), (earlier, 1)):
        with pytest.raises(runnext.RaceError, match=rf"KeyError\W+{policies}"):
            runnext.replay(program, token, memory_limit="1MB")


@pytest.mark.skipif(not SYSTEM.has_gil, reason="arrays are freed late")
@pytest.mark.filterwarnings("default::RuntimeWarning", "ignore:live results")
def test_the_limit_holds_for_results_that_fused_graphs_read():
    def peak(limit):
        counts = []

        def program(ex):
            made = []

            def load():
                made.append(weakref.ref(array := np.ones(12_500)))
                counts.append(sum(each() is not None for each in made))
                return array

            def reduce(array):
                return float((ex.tensor(array, copy=False) * 2 + 1).sum())

            loads = [ex.submit(load) for _ in range(12)]
            sums = [ex.submit(reduce, loads.pop(0)) for _ in range(12)]
            return sum(ex.gather(sums).result())

        options = {"max_workers": 2, "memory_limit": limit, "switch": "sync"}
        assert runnext.explore(program, runs=6, **options) == 12 * 37_500
        return max(counts)

    assert peak("300kB") <= 3 + 2 < peak(None)


@pytest.mark.filterwarnings("default::RuntimeWarning", "ignore:live results")
def test_a_race_with_a_graph_is_found_and_replayed_while_the_limit_holds_tasks():
    def program(ex, declare=lambda x: x):
        kept = ex.submit(np.ones, 10_000).result()
        borrowed = ex.tensor(kept, copy=False)
        ex.submit(np.copyto, declare(kept[:2]), 0)
        return float((borrowed * 2).sum())

    with pytest.raises(runnext.RaceError, match=r"(?s)data race.*op 'multiply'") as found:
        runnext.explore(program, memory_limit="10kB")
    with pytest.raises(runnext.RaceError) as replayed:
        runnext.replay(program, found.value.token, memory_limit="10kB")
    assert str(replayed.value) == str(found.value)
    fixed = partial(program, declare=runnext.writes)
    assert runnext.explore(fixed, runs=10, memory_limit="10kB") == 19_996


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [1, 2])
def test_what_a_task_waits_for_starts_over_the_limit_as_it_does_without_race_mode(workers, caplog):
    def program(ex):
        def parent(array):
            return ex.submit(abs, ex.submit(int, -3)).result(timeout=0.01)

        return ex.submit(parent, ex.submit(np.ones, 10_000)).result()

    assert runnext.explore(program, runs=10, max_workers=workers, memory_limit="10kB") == 3
    assert not caplog.records
