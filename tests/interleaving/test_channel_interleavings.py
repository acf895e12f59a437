"""Channels, with their threads switched between instructions. The queues have their own cases."""

from functools import cache
from importlib import import_module

import pytest

from interleaving.channel_bugs import BUGS
from interleaving.channel_cases import CASES
from interleaving.planting import planted
from interleaving.search import EFFORT, replay, search
from runnext_devices.sync import waiting
from runnext_devices.sync.platform import SYSTEM
from support import PATIENCE

_CORE = "channel coroutines limit parking scope select suspension wait_queue waiter"
MODULES = [waiting, *[import_module(f"runnext.core.{name}") for name in _CORE.split()]]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * PATIENCE * max(EFFORT, 1))]


@cache
def failure_of(case):
    return search(case, SYSTEM.has_gil, modules=MODULES).failure


@pytest.mark.parametrize("case", CASES)
def test_no_interleaving_fails(case):
    assert failure_of(case) is None


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]
    assert failure_of(bug.case) is None
    with planted(bug.function, bug.edits):
        verdict = search(bug.case, SYSTEM.has_gil, modules=MODULES)
        assert verdict.failure is not None, f"{verdict.runs} runs missed it"
        assert bug.symptom in verdict.failure
        again = replay(bug.case, SYSTEM.has_gil, verdict.departures, modules=MODULES)
        assert bug.symptom in again.failure
