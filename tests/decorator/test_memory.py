"""Under `parallel`, a value is there for as long as anything can read it."""

import numpy as np
import pytest

from wrapped import check, ramp

pytestmark = [pytest.mark.filterwarnings("always::RuntimeWarning"), pytest.mark.not_in_race_mode]


def squared_error(a, b):
    return (lambda: (a - b) ** 2)()


def relaxed(a, b):
    a -= 0.5 * b
    return np.sum((a - b) ** 2)


def named_steps(a, b):
    error = a - b
    squared = squared_error(a, b)
    loss = np.where(error > 1, error, squared).mean()
    return loss + (b * b).sum()


@pytest.mark.parametrize(
    "fn",
    [
        named_steps,
        lambda a, b: (a * b + 1) * (a - b) / (b + 2),
        lambda a, b: ((a - b) ** 2 / (b + 1)).sum(),
        lambda a, b: np.sqrt(np.mean((a[1:] - b[:-1]) ** 2)),
        lambda a, b: (a.reshape(-1, 1000) * b[:1000]).max(axis=0),
        lambda a, b: np.mean(squared_error(a, b)),
        relaxed,
    ],
)
def test_values_that_are_used_once(ex, fn):
    check(ex, fn, ramp(), ramp()[::-1], close=True)


def is_read_again(x):
    y = x + 1
    return y.sum(), y.max()


def is_kept_elsewhere(x):
    y = x + 1
    kept = [y]
    return y.sum(), kept


def is_in_a_loop(x):
    y, totals = x + 1, []
    for _ in range(2):
        totals.append(y.sum())
    return totals


def outlives_a_write_to_its_source(x):
    y = x + 1
    total = y.sum()
    x += total


def is_swapped(x):
    y, z = x + 1, x + 2
    return z.sum(), y


def outlives_other_work(x):
    y = x + 1
    return y.sum(), (x * x).sum(), x + 2


def is_kept_as_a_view(x):
    y = x + 1
    tail = y[1:]
    return (tail * tail).sum(), tail


def is_read_after_its_source_has_changed(x):
    y = x + 1
    tail = y[1:]
    total = tail.sum()
    np.add(x, 1, out=x)
    return total, tail * x[1:]


def _hides_a_view(x, kept):
    y = x + 1
    kept.append(tail := y[1:])
    return tail.sum()


def is_kept_many_times(x):
    kept = []
    return [_hides_a_view(x * 2, kept) for _ in range(9)], kept, x.__imul__(3)


@pytest.mark.parametrize(
    "fn",
    [
        is_read_again,
        is_kept_elsewhere,
        is_in_a_loop,
        outlives_a_write_to_its_source,
        is_swapped,
        outlives_other_work,
        is_kept_as_a_view,
        is_read_after_its_source_has_changed,
        is_kept_many_times,
    ],
)
def test_values_that_outlive_a_reduction(ex, fn):
    check(ex, fn, ramp())
