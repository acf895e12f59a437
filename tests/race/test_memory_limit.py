"""Race mode and `memory_limit` together."""

import weakref

import numpy as np
import pytest

import runnext
from runnext.race.search.tokens import parse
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
