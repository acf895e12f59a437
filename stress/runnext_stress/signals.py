"""Signals, for a command whose child processes run in sessions of their own."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """These signals only leave a note, so they cannot cut short a start or a clean-up."""
    requests: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    # A terminal's other signals do not reach the children either. `nohup` must still work.
    for name in ("SIGHUP", "SIGQUIT"):
        if (other := getattr(signal, name, None)) and signal.getsignal(other) is signal.SIG_DFL:
            numbers.append(other)
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, lambda number, frame: requests.append(number))
                restore.callback(signal.signal, number, before)
        yield requests


def how_it_ended(status: int) -> str:
    """Describes a child's `returncode`."""
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
