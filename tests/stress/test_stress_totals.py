"""The verdict on a whole run, from made-up rounds."""

import pytest

from runnext_stress.stress.rounds import MECHANISMS, Result
from runnext_stress.stress.settings import DEFAULT_RUNS, Fault, Mode, Round
from runnext_stress.stress.totals import RoundTotals

MIB = 2**20


def problems(first, results, *, seeds_vary=True, max_growth=None):
    totals = RoundTotals(first)
    for result in results:
        totals.add(result, pid=1)
    totals.check_whole_run(seeds_vary=seeds_vary, max_growth=max_growth)
    return totals.problems


def test_a_full_size_run_must_reach_what_it_can():
    results = [Result(counts=dict.fromkeys(MECHANISMS, 1) | {"steals": 0})] * DEFAULT_RUNS
    assert problems(Round(0), results) == ["the run never reached: steals"]
    assert problems(Round(0, workers=1, faults=frozenset({Fault.DEVICE})), results) == [
        "the run never reached: --faults device"
    ]
    assert problems(Round(0), results[1:]) == []
    unbatched = [Result(counts=dict.fromkeys(MECHANISMS, 1) | {"batched_calls": 0})] * DEFAULT_RUNS
    assert problems(Round(0), unbatched) == ["the run never reached: batched_calls"]
    assert problems(Round(0, mode=Mode.SHUFFLE), unbatched) == []
    assert problems(Round(0), results, seeds_vary=False) == []
    assert problems(Round(0, mode=Mode.RACE), results) == []


@pytest.mark.parametrize(
    ("mebibytes", "expected"),
    [
        (range(1, 101), ["resident memory grew by 40.0 MiB, more than 8.0 MiB"]),
        (range(1, 2001), ["resident memory grew by 1,600.0 MiB, more than 8.0 MiB"]),
        ([*range(1, 121), *[120] * 180], []),
        ([1] * 10 + [50] * 90, []),
        ([50] * 80 + [500, 50] * 10, []),
        ([50] * 19, ["memory was not measured over 20 rounds in any one process"]),
    ],
    ids=["leak", "long leak", "caches that fill", "warm-up", "large rounds", "too short"],
)
def test_memory_growth(mebibytes, expected):
    results = [Result(resident_bytes=count * MIB) for count in mebibytes]
    assert problems(Round(0, size=1), results, max_growth=8 * MIB) == expected
