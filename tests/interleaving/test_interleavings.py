"""The real scheduler and stream device, with their threads switched between instructions.

RUNNEXT_TEST_EFFORT multiplies the number of runs, and `pytest -rP` shows how many were made.
"""

from functools import cache

import pytest

from interleaving import (
    device_bugs,
    device_cases,
    map_bugs,
    map_cases,
    queue_cases,
    scheduler_bugs,
    waiting_cases,
)
from interleaving.planting import planted
from interleaving.search import EFFORT, replay, search
from runnext_devices.sync.platform import SYSTEM
from support import PATIENCE

SCHEDULER_CASES = [*queue_cases.CASES, *waiting_cases.CASES, *map_cases.CASES]
BUGS = {**scheduler_bugs.BUGS, **map_bugs.BUGS, **device_bugs.BUGS}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * PATIENCE * max(EFFORT, 1))]

search_unplanted = cache(search)


def require_pass(verdict):
    if verdict.failure is not None:
        pytest.fail(f"run {verdict.runs}: {verdict.failure}", pytrace=False)
    print(f"passed {verdict.runs} runs, of {verdict.distinct} different interleavings")


@pytest.mark.parametrize("case", [*SCHEDULER_CASES, *device_cases.CASES])
def test_no_interleaving_fails(case):
    require_pass(search_unplanted(case, SYSTEM.has_gil))


@pytest.mark.parametrize("case", SCHEDULER_CASES)
def test_nor_under_the_other_builds_rules(case):
    require_pass(search(case, not SYSTEM.has_gil, brief=True))


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]
    has_gil = SYSTEM.has_gil or bug.needs_gil
    require_pass(search_unplanted(bug.case, has_gil))
    with planted(bug.function, bug.edits):
        verdict = search(bug.case, has_gil)
        assert verdict.failure is not None, f"{verdict.runs} runs missed it"
        assert bug.symptom in verdict.failure
        assert bug.symptom in replay(bug.case, has_gil, verdict.departures).failure
    print(f"caught at run {verdict.runs}")
