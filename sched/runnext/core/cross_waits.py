"""Whether a wait that has kept its worker leads back to its own executor, and so needs it.

Only the monitor asks. The answer matters only while work is queued, and then it is awake anyway.
"""

from typing import TYPE_CHECKING, Any

from runnext.core.waitable import Wait, Waitable, waits_of

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler


def leads_back(wait: Wait, home: "Scheduler") -> list[Waitable] | None:
    """None if it does not, or else the futures of `home` that it is known to need.

    A bare future, an event or a `blocking()` block counts, as any task could be what ends it.
    """
    waits: dict[Scheduler, dict[Any, Wait]] = {}
    needed: set[Scheduler] = set()
    seen: set[Waitable] = set()
    found: list[Waitable] = []
    is_unknown = False
    frontier = [*wait.futures]
    while frontier:
        node = frontier.pop()
        if node._done or node in seen:
            continue
        seen.add(node)
        if (owner := node._scheduler) is None:
            is_unknown |= node._is_bare
        elif owner is home and (wait.is_elsewhere or node._ready_cell()):
            found.append(node)
        else:
            if owner not in waits:
                waits[owner] = _waits_by_task(owner)
            if (inner := waits[owner].get(node)) is not None and not inner.latch.is_set:
                frontier += [*inner.futures]
                is_unknown |= not inner.futures and inner.tasks[-1]._runs_users_code()
                continue
            frontier += node._prerequisites()
            if owner is home:
                is_unknown |= inner is not None  # it is ready to resume
            elif owner not in needed:  # it takes one of that executor's workers
                needed.add(owner)
                frontier += _awaited_by_every_worker(owner)
    return found if found or is_unknown else None


def _waits_by_task(scheduler: "Scheduler") -> dict[Any, Wait]:
    return {task: wait for wait in waits_of(scheduler) for task in wait.tasks}


def _awaited_by_every_worker(scheduler: "Scheduler") -> list[Waitable]:
    """If each of its workers is kept by a wait, nothing else runs there until one ends."""
    waits = [*scheduler.pool.keeping]
    if len(waits) < len(scheduler.pool.workers):
        return []
    return [future for wait in waits for future in [*wait.futures]]
