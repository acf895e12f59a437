"""Rounds under `shuffle=` and `race=`."""

import pytest

import runnext
from runnext_stress.stress.rounds import play
from runnext_stress.stress.settings import DEFAULT_RACE_SIZE, Fault, Mode, Round


def plan(seed, mode=Mode.RACE):
    return Round(seed, DEFAULT_RACE_SIZE, mode=mode, faults=frozenset(Fault))


@pytest.mark.parametrize("mode", [Mode.SHUFFLE, Mode.RACE])
def test_rounds_pass_on_an_executor_with_their_seed(monkeypatch, mode):
    seeds = []

    def executor(*args, make=runnext.Executor, **options):
        seeds.append(options[mode])
        return make(*args, **options)

    monkeypatch.setattr(runnext, "Executor", executor)
    results = [play(plan(seed, mode)) for seed in (0, 3, 14)]
    assert [result.problems for result in results] == [[]] * 3
    assert seeds == [0, 3, 14]
    assert results[0].faults["device"]


def test_race_mode_repeats_a_round_step_for_step():
    records = []
    first, second = (play(plan(1), lambda _, record: records.append(record)) for _ in range(2))
    assert first == second
    assert records[0].started == records[1].started != sorted(records[0].started)


def test_a_race_fails_the_round(monkeypatch):
    monkeypatch.setattr(runnext, "writes", lambda view: view)
    monkeypatch.setattr(runnext, "reads", lambda view: view)
    result = play(Round(2, 300, mode=Mode.RACE))
    assert result.verdict == "wrong"
    assert result.problems[0].startswith("the round raised RaceError")


def test_a_function_gets_room_though_another_stream_has_a_gap():
    """Only without the GIL does this schedule leave such a gap."""
    assert play(plan(7)).problems == []
