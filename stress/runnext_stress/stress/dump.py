"""What a hung round looks like. Takes no lock, since whatever hangs may hold one."""

from collections.abc import Iterator

import runnext
from runnext.core.lowlevel import PROCESS, dump_of
from runnext_devices.streams.device import StreamDevice
from runnext_stress.stress.task_runs import Record

_NUMBERS_SHOWN = 12


def queues(executor: runnext.Executor, record: Record) -> str:
    """What only the round knows: its tasks' numbers, and any that the scheduler has lost."""
    known = set(executor._scheduler.load.unfinished())
    unfinished = {number: x for number, x in {**record.futures}.items() if not x.done()}
    lists = {
        "started and unfinished": [number for number, x in unfinished.items() if x.running()],
        "not started": [number for number, x in unfinished.items() if not x.running()],
        "in no queue and on no thread": [n for n, x in unfinished.items() if x not in known],
    }
    lines = [f"{title}: {_listing(numbers)}" for title, numbers in lists.items()]
    return "Queues:\n" + "".join(f"  {line}\n" for line in (*lines, *_device_queues(executor)))


def stacks() -> str:
    """`runnext.dump()`, with runnext's own frames and threads."""
    return dump_of(PROCESS.schedulers.members(), shows_internals=True) + "\n"


def _listing(numbers: list[int]) -> str:
    names = [f"task {number}" for number in numbers[:_NUMBERS_SHOWN]]
    more = ", ..." * (len(numbers) > _NUMBERS_SHOWN)
    return f"{len(numbers)} ({', '.join(names)}{more})" if numbers else "0"


def _device_queues(executor: runnext.Executor) -> Iterator[str]:
    for device in executor._dispatcher.devices.opened():
        if isinstance(device, StreamDevice):
            parts = device._parts
            yield (
                f"{device.name}: {len(parts.submissions._backlog)} calls in the backlog, "
                f"{len(parts.uploader.completions.in_flight)} sends and "
                f"{len(parts.compute.completions.in_flight)} launches in flight"
            )
