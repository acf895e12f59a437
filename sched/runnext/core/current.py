"""Which runner, if any, the calling thread is."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runnext.core.runner import Runner


class _Current(threading.local):
    runner: "Runner | None" = None


current = _Current()


def blocking() -> AbstractContextManager[None]:
    """Give up this task's worker for the length of a `with` block that waits.

    Other tasks run meanwhile, and leaving the block waits for a free worker.
    Outside a task it does nothing.
    """
    runner = current.runner
    return nullcontext() if runner is None else runner.suspender.blocking()
