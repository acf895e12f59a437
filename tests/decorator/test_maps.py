"""Under `parallel`, two maps of one file are one array."""

import numpy as np
import pytest

import runnext
from wrapped import assert_alike, check, ramp

pytestmark = [pytest.mark.filterwarnings("always"), pytest.mark.not_in_race_mode]


@pytest.mark.parametrize("view", [np.asarray, lambda x: x], ids=["asarray", "memmap"])
def test_two_maps_of_one_file(ex, tmp_path, view):
    @runnext.parallel(executor=ex, min_size=0)
    def reverse(target, source):
        target[:] = source[::-1] * 1.0
        target += 1
        return source * 2

    values = np.arange(500_000.0)
    values.tofile(tmp_path / "x")
    target, source = (view(np.memmap(tmp_path / "x", float, mode)) for mode in ("r+", "r"))
    result = reverse(target, source)
    np.testing.assert_array_equal(target, values[::-1] + 1)
    np.testing.assert_array_equal(result, target * 2)


def test_a_plan_for_plain_arrays_does_not_serve_two_maps_of_one_file(ex, tmp_path):
    def shift(a, b):
        a[1:] = b[:-1] * 2 + 1

    f, expected = runnext.parallel(shift, executor=ex, min_size=0), ramp()
    f(ramp(), ramp())
    expected.tofile(tmp_path / "x")
    f(*[np.asarray(np.memmap(tmp_path / "x", float)) for _ in range(2)])
    shift(expected, expected)
    assert_alike(np.fromfile(tmp_path / "x"), expected)


def test_a_map_is_still_a_map(ex, tmp_path):
    mapped = np.memmap(tmp_path / "x", float, "w+", shape=1000)
    check(ex, lambda x: (isinstance(x, np.memmap), x * 2 + 1), make=lambda: [mapped], min_size=0)
