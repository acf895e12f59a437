"""What a hung round looks like. Takes no lock, since whatever hangs may hold one."""

import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import runnext
from runnext_devices.streams.device import StreamDevice
from runnext_stress.stress.task_runs import Record

_NAMES_SHOWN = 12


def queues(executor: runnext.Executor, record: Record) -> str:
    scheduler = executor._scheduler
    pool = scheduler.pool
    numbers = {future: number for number, future in record.futures.copy().items()}

    def listing(tasks: Iterable[Any]) -> str:
        names = [f"task {numbers[task]}" if task in numbers else task._label() for task in tasks]
        more = ", ..." if len(names) > _NAMES_SHOWN else ""
        return f"{len(names)} ({', '.join(names[:_NAMES_SHOWN])}{more})" if names else "0"

    queued = {"global queue": _holders(pool.global_queue)}
    for worker in pool.workers:
        state = "idle" if worker in pool.idle else "held"
        queued[f"worker {worker.index} ({state})"] = _holders(worker.queue.tickets)
    queued["behind inputs"] = list(scheduler.blocked.copy())
    findable = {task for tasks in queued.values() for task in tasks}
    unfinished = [future for future in numbers if not future.done()]
    lists = {
        **queued,
        "started and unfinished": [x for x in unfinished if x.running()],
        "unstarted and in no queue": [x for x in unfinished if x._ticket and x not in findable],
    }
    lines = [f"{title}: {listing(tasks)}" for title, tasks in lists.items()]
    for wait in list(scheduler.waits.copy())[:_NAMES_SHOWN]:
        lines.append(f"waiting: {listing(wait.tasks)} for {listing(list(wait.futures))}")
    lines.append(
        f"threads: {len(pool.runners)}, of which {len(pool.parked)} parked, "
        f"{len(pool.suspended)} suspended and {len(pool.resuming)} ready to resume"
    )
    lines += _device_queues(executor)
    return "Queues:\n" + "".join(f"  {line}\n" for line in lines)


def stacks() -> str:
    """Of every other thread. Those with the same stack are listed together."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads: defaultdict[str, list[str]] = defaultdict(list)
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            threads["".join(traceback.format_stack(frame))].append(names.get(ident, str(ident)))
    return "".join(f"Stack of {', '.join(alike)}:\n{stack}" for stack, alike in threads.items())


def _holders(tickets: Any) -> list[Any]:
    return [task for ticket in tickets.copy() for task in ticket.copy()]


def _device_queues(executor: runnext.Executor) -> Iterator[str]:
    for device in executor._dispatcher.devices.opened():
        if isinstance(device, StreamDevice):
            parts = device._parts
            yield (
                f"{device.name}: {len(parts.feeder._backlog)} calls in the backlog, "
                f"{len(parts.uploader.completions.in_flight)} sends and "
                f"{len(parts.compute.completions.in_flight)} launches in flight"
            )
