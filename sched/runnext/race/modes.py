"""Which mode an executor is in, from its arguments, the environment and the calling thread.

The rest of race mode is imported on first use, which spares every other program that time.
"""

import operator
import os
from typing import NamedTuple

from runnext.core.lowlevel import Internals
from runnext.race.platform import calling
from runnext_devices.environment import is_switched_off
from runnext_devices.sync.platform import SYSTEM

DEFAULT_WORKERS = 8  # whatever the machine, so that a token means the same on all of them
DEFAULT_TIMEOUT = 5.0
_MAX_SEED = 1 << 128


class Mode(NamedTuple):
    shuffle: int | None = None
    race: int | None = None


def choose_mode(shuffle: int | None, race: int | None, internals: Internals) -> Mode:
    mode = Mode(_given("shuffle", shuffle), _given("race", race))
    if internals.platform is not SYSTEM or internals.observer or internals.policies:
        return Mode()  # one of our own tests or tools has already replaced these parts
    if is_being_explored():
        return Mode(race=0)
    if shuffle is None and race is None:
        mode = Mode(seed_in("RUNNEXT_SHUFFLE"), seed_in("RUNNEXT_RACE"))
    if None not in mode:
        raise ValueError("choose one of shuffle= (RUNNEXT_SHUFFLE) and race= (RUNNEXT_RACE)")
    return mode


def is_being_explored() -> bool:
    platform = None if calling.managed is None else calling.managed.platform
    return (
        platform is not None
        and not platform.is_free_running
        and getattr(platform, "is_explored", False)
    )


def checked_seed(name: str, value: int) -> int:
    try:
        seed = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}") from None
    return seed % _MAX_SEED


def _given(name: str, value: int | None) -> int | None:
    return None if value is None or value is False else checked_seed(name, value)


def seed_in(variable: str) -> int | None:
    """0 means off, as in every other variable, so only an argument can give that seed."""
    text = os.environ.get(variable, "").strip()
    if not text or is_switched_off(variable):
        return None
    try:
        return checked_seed(variable, int(text))
    except ValueError:
        raise ValueError(
            f"{variable} must be a whole number, the seed or 0 for off, not {text!r}"
        ) from None
