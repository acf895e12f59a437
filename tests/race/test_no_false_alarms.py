"""Correct programs give their value in every schedule, however they synchronise."""

import numpy as np
import pytest

import runnext
from race.programs import EFFORT
from race.programs_correct import HANDOVERS, PROGRAMS, bump
from runnext import reads, writes
from support import AWKWARD, awkward

RUNS = 20 * EFFORT


def explore(program):
    return runnext.explore(program, runs=RUNS, devices=[runnext.SimulatedDevice()])


def between_two_writes(handover, in_a_task):
    def program(ex):
        data = np.zeros(4)
        bump(data)
        handover(ex, data)
        bump(data)
        return data.tolist()

    return (lambda ex: ex.submit(program, ex).result()) if in_a_task else program


either_caller = pytest.mark.parametrize("in_a_task", [False, True], ids=["submitter", "task"])


@either_caller
@pytest.mark.parametrize("handover", HANDOVERS.values(), ids=HANDOVERS)
def test_a_wait_orders_the_writes_around_it(handover, in_a_task):
    assert explore(between_two_writes(handover, in_a_task)) == [3, 3, 3, 3]


@either_caller
def test_the_same_writes_race_without_a_wait(in_a_task):
    """Or the silence above could mean that nothing watches the array."""
    with pytest.raises(runnext.RaceError, match="data race"):
        explore(between_two_writes(lambda ex, data: ex.submit(bump, data), in_a_task))


@pytest.mark.parametrize(("program", "value"), PROGRAMS.values(), ids=PROGRAMS)
def test_a_correct_program_gives_its_value(program, value):
    assert explore(program) == value


@pytest.mark.parametrize("kind", AWKWARD)
def test_an_awkward_array_is_read_together_and_written_in_turn(kind, tmp_path):
    def program(ex):
        array = awkward(kind, tmp_path)
        borrowed = ex.tensor(array, copy=False)
        sums = [ex.submit(np.sum, each) for each in (array, reads(array), borrowed)]
        totals = [float(borrowed.to("sim:0").sum()), *map(float, ex.gather(sums).result())]
        if array.flags.writeable:
            ex.submit(bump, writes(array))
            ex.submit(bump, writes(array)).result()
            bump(array)
        return totals

    assert explore(program) == [awkward(kind, tmp_path).sum()] * 4
