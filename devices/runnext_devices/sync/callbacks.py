"""Running users' done-callbacks."""

import logging
from collections.abc import Callable
from typing import TypeVar

from runnext_devices.sync.waiting import this_thread

T = TypeVar("T")

logger = logging.getLogger("runnext")


def run_callback(callback: Callable[[T], object], finished: T) -> None:
    """Log a failure instead of raising it; only a user's own thread hears Ctrl-C or exit."""
    try:
        callback(finished)
    except BaseException as error:
        is_users_thread = this_thread.host is None and not this_thread.serves_timers
        if is_users_thread and not isinstance(error, Exception):
            raise
        logger.exception("exception calling callback for %r", finished)
