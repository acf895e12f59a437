"""Putting things right in a forked child, where only the forking thread lives on."""

import os
from typing import Protocol

from runnext_devices.sync.weak_registry import WeakRegistry


class ForkHandler(Protocol):
    def _after_fork(self) -> None:
        """Called in the child, in the order of registration. Must take no lock and not wait."""


FORK_HANDLERS: WeakRegistry[ForkHandler] = WeakRegistry()

# The parent's work in progress. Its finalizers would call a driver that the child cannot use.
LEAKED_AFTER_FORK: list[object] = []

generation = 0  # how many forks lie between this process and the import


def _in_child() -> None:
    global generation
    generation += 1
    for handler in FORK_HANDLERS.members():
        handler._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
