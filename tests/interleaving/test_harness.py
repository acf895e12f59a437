"""The search itself, on programs small enough to know every outcome of."""

import sys

import pytest

from interleaving import device_cases, queue_cases, waiting_cases
from interleaving.planting import assume, planted, sets, skip, uses
from interleaving.search import runs_of, search
from interleaving.strategies import Coin, Departures, bounded_runs, departures_of
from runnext_devices.sync.waiting import Parker
from support import run_child

HERE = [sys.modules[__name__]]


class Tally:
    def __init__(self):
        self.count = 0
        self.log = []

    def add(self):
        self.count += 1

    def add_under(self, lock):
        with lock:
            self.count += 1

    def sign_twice(self, name):
        self.log.append(name)
        self.log.append(name)


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_switch_inside_one_line_loses_an_update_unless_it_is_locked(is_locked):
    def case(stage):
        tally, lock = Tally(), stage.reentrant_lock()
        call = (tally.add_under, lock) if is_locked else (tally.add,)
        stage.spawn(*call)
        stage.spawn(*call)
        with stage.exploring():
            stage.settle()
        assert tally.count == 2

    assert (search(case, True, modules=HERE).failure is None) == is_locked


@pytest.mark.parametrize(
    ("bound", "expected"),
    [(0, "aabb"), (1, "aabb abba bbaa"), (2, "aabb abab abba baab bbaa")],
)
def test_the_bounded_search_finds_every_order_within_its_bound_and_no_other(bound, expected):
    orders = set()

    def case(stage):
        tally = Tally()
        for name in "ab":
            stage.spawn(tally.sign_twice, name)
        with stage.exploring():
            stage.settle()
        orders.add("".join(tally.log))

    with runs_of(case, True, HERE) as run:
        list(bounded_runs(run, bound))
    assert sorted(orders) == expected.split()


def test_a_timer_does_not_hide_a_lost_wake_up():
    def case(stage):
        stage.spawn(Parker(stage).park, 0.001).join()

    assert "every thread is asleep" in search(case, True).failure


def test_a_thread_that_spins_is_reported():
    def case(stage):
        tally = Tally()
        while True:
            tally.add()

    assert "never stops" in search(case, True, modules=HERE).failure


def test_a_case_in_which_nothing_is_traced_does_not_pass():
    with pytest.raises(AssertionError, match="no instruction was traced"):
        search(queue_cases.push_and_park, True, modules=[])


@pytest.mark.parametrize(
    "case",
    [queue_cases.two_thieves, waiting_cases.suspend_and_resume, device_cases.evict_and_restore],
)
def test_a_random_run_replays_step_for_step(case):
    with runs_of(case, True) as run:
        run(Departures({}))  # fills the caches of the code under test
        for seed in range(5):
            choices = run(Coin(seed, chance=0.2)).choices
            assert departures_of(choices)
            assert run(Departures(departures_of(choices))).choices == choices


@pytest.mark.parametrize(
    ("site", "count"), [(uses("absent"), 0), (uses("append"), 2), (uses("append", nth=2), 2)]
)
def test_a_site_that_is_missing_or_ambiguous_is_refused(site, count):
    with (
        pytest.raises(LookupError, match=f"{count} times"),
        planted(Tally.sign_twice, [skip(site)]),
    ):
        pass


def test_a_planted_bug_changes_only_its_site_and_only_for_the_block():
    def count_and_log(tally):
        if tally.count == 0 and tally.log == []:
            tally.count, tally.log = 1, ["set"]
        return tally.count, tally.log

    with planted(count_and_log, [skip(sets("count"))]):
        assert count_and_log(Tally()) == (0, ["set"])
    with planted(count_and_log, [assume(uses("log", nth=0), False)]):
        assert count_and_log(Tally()) == (0, [])
    assert count_and_log(Tally()) == (1, ["set"])


def test_a_run_that_was_given_up_does_not_hold_up_the_exit(pytestconfig):
    child = run_child(
        """
        from interleaving.search import search
        from interleaving.workshop import Workshop

        def case(stage):
            shop = Workshop(stage, 1)
            shop.ex.submit(shop.costly, "a")
            kept.append(shop)
            raise ValueError("before the worker's thread has run")

        kept = []
        print(search(case, True).failure)
        """,
        cwd=pytestconfig.rootpath / "tests",
    )
    assert (child.returncode, child.stderr) == (0, "")
    assert "before the worker's thread has run" in child.stdout
