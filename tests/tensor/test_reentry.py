"""A signal handler or a finalizer may use tensors at any point of another op."""

import itertools
import sys

import numpy as np
import pytest

import runnext

pytestmark = pytest.mark.not_in_race_mode

HANDLERS = {
    "reads": lambda total, other: total.numpy(),
    "starts": lambda total, other: total.event,
    "issues": lambda total, other: other.__iadd__(other * 2),
}


def with_handler_at(point, handler, ops):
    """Python runs one as a function starts and after a call to C. Returns whether it ran."""
    points = itertools.count()

    def watch(frame, event, argument):
        if event in ("call", "c_return") and next(points) == point:
            handler()

    sys.setprofile(watch)
    try:
        ops()
    finally:
        sys.setprofile(None)
    return next(points) > point


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("is_known", [False, True], ids=["new", "repeated"])
@pytest.mark.parametrize("name", HANDLERS)
def test_no_op_is_lost(name, is_known, device):
    def trial(point):
        total, other = (ex.tensor(np.ones(4), device=device) for _ in range(2))
        total += 1.0
        HANDLERS["issues"](total, other)
        made = [total * 2.0]
        if not is_known:
            ex._dispatcher.recorder._known.clear()

        def ops():
            total.__iadd__(1.0)
            made.append(total * 2.0)

        has_run = with_handler_at(point, lambda: HANDLERS[name](total, other), ops)
        tripled = 9 if has_run and name == "issues" else 3
        assert [x.numpy()[0] for x in (total, other, *made)] == [3, tripled, 4, 6], point
        return has_run

    with runnext.Executor(2, devices=["sim:0"]) as ex:
        ex._dispatcher.inline_seconds = -1.0
        points = next(point for point in itertools.count() if not trial(point))
    assert points > 20
