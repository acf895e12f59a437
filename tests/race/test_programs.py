"""Each buggy program is found, explained and replayed, and its corrected twin is left alone."""

from functools import partial

import pytest

import runnext
from race import programs_memory, programs_order
from race.programs import EFFORT, bugs_in

BUGS = bugs_in(programs_memory, programs_order)

each_bug = pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)


@each_bug
def test_a_bug_is_reported_and_its_token_repeats_the_report(bug):
    with pytest.raises(runnext.RaceError) as found:
        runnext.explore(bug.program, runs=100, **bug.options())
    for phrase in bug.expected():
        assert phrase in str(found.value)

    with pytest.raises(runnext.RaceError) as replayed:
        runnext.replay(bug.program, found.value.token, **bug.options())
    assert str(replayed.value) == str(found.value)


@pytest.mark.slow
@each_bug
def test_the_corrected_twin_is_silent(bug):
    runnext.explore(partial(bug.program, fixed=True), runs=100 * EFFORT, **bug.options())
