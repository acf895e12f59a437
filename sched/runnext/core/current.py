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
    """Return a context manager that frees the calling task's worker during its block.

    Use it around a wait that runnext cannot see, such as one on a socket, a `queue.Queue` or
    another kind of pool:

    ```python
    with runnext.blocking():
        item = jobs.get()
    ```

    Another task runs on the worker meanwhile, and leaving the block waits for a free worker.
    Outside a task it does nothing. An `async def` task cannot await inside the block.
    """
    runner = current.runner
    return nullcontext() if runner is None else runner.suspender.blocking()
