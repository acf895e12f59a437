"""A plain thread's untimed waits, which share one parker."""

import threading

import pytest

from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import Latch, Parker, sleeping

pytestmark = pytest.mark.not_in_race_mode


def test_a_late_wake_up_does_not_end_the_next_wait(monkeypatch):
    first, second, parks, park = Latch(SYSTEM), Latch(SYSTEM), [], Parker.park
    ident = threading.get_ident()

    def set_at_the_second(parker, timeout=None):
        if threading.get_ident() == ident:
            parks.append(sleeping()[ident][0])
            if len(parks) == 2:
                second.set()
        return park(parker, timeout)

    first.set()
    first.block(None)
    first.set()
    monkeypatch.setattr(Parker, "park", set_at_the_second)
    second.block(None)
    assert (parks, ident in sleeping()) == ([second, second], False)


def test_a_wait_inside_a_wait_leaves_its_wake_up_alone():
    """As in a signal handler."""
    inner, wakes = Latch(SYSTEM), []

    class Outer(Latch):
        @property
        def is_set(self):
            inner.set()
            inner.block(None)
            wakes.extend([self.wake, inner.wake])
            return True

        @is_set.setter
        def is_set(self, value):
            pass

    Outer(SYSTEM).block(None)
    assert wakes[0] != wakes[1]
