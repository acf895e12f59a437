"""The detector on simulated streams."""

import numpy as np
import pytest

import runnext
from interleaving import device_bugs
from interleaving.planting import planted


def two_streams(waits, second_part):
    def program(ex):
        device = runnext.SimulatedDevice()
        array = runnext.SendContext(np.zeros(8), device).result()
        first, second = (device._parts.context.driver.stream() for _ in range(2))
        with first:
            array[:4] = 1
        if waits:
            second.wait(first.record())
        with second:
            array[second_part].sum()
        for stream in (first, second):
            stream.record().synchronize()

    return program


def test_a_missing_wait_names_both_kernels_and_the_region():
    with pytest.raises(runnext.RaceError) as caught:
        runnext.explore(two_streams(False, slice(2, 6)), runs=1)
    for part in ("bytes 16 to 32 of", "writes it in 'setitem'", "reads it in 'sum'"):
        assert part in str(caught.value)
    assert __file__ in str(caught.value)


@pytest.mark.parametrize(("waits", "part"), [(True, slice(2, 6)), (False, slice(4, 8))])
def test_a_wait_or_a_disjoint_part_is_silent(waits, part):
    assert runnext.explore(two_streams(waits, part), runs=30) is None


@pytest.mark.parametrize("name", [name for name in device_bugs.BUGS if "not wait for its" in name])
def test_a_wait_missing_from_the_device_itself_is_a_race(name):
    def program(ex):
        return float((ex.tensor(np.ones(4), device="sim:0") + 1).sum())

    assert runnext.explore(program, runs=30, devices=["sim:0"]) == 8
    bug = device_bugs.BUGS[name]
    with planted(bug.function, bug.edits), pytest.raises(runnext.RaceError, match="later stream"):
        runnext.explore(program, runs=30, devices=["sim:0"])
