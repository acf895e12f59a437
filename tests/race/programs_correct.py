"""Correct programs. In most, one way of waiting is all that orders two writes to an array."""

import asyncio
import concurrent.futures
import queue
import threading

import numpy as np
import trio

import runnext
from runnext import reads, writes

HANDOVERS = {}  # each has `bump(data)` called once, and returns when that is over
PROGRAMS = {}  # each with the value that it must give


def handover(function):
    HANDOVERS[function.__name__] = function
    return function


def gives(value):
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, value))[0]


def bump(data):
    data += 1


@handover
def result(ex, data):
    ex.submit(bump, data).result()


@handover
def exception(ex, data):
    ex.submit(lambda: (bump(data), 1 / 0)).exception()


@handover
def polling_done(ex, data):
    future = ex.submit(bump, data)
    while not future.done():
        pass


@handover
def retrying_a_timeout(ex, data):
    future = ex.submit(bump, data)
    while True:
        try:
            return future.result(timeout=0.01)
        except TimeoutError:
            pass


@handover
def awaiting(ex, data):
    async def relay():
        await ex.submit(bump, data)

    ex.submit(relay).result()


@handover
def futures_compat(ex, data):
    concurrent.futures.wait([ex.submit(bump, half) for half in np.split(data, 2)])


@handover
def as_completed(ex, data):
    for _ in concurrent.futures.as_completed([ex.submit(bump, data)]):
        pass


@handover
def mapping(ex, data):
    list(ex.map(bump, np.split(data, 4), buffersize=2))


@handover
def gather(ex, data):
    ex.gather([ex.submit(bump, data[start::2]) for start in (0, 1)]).result()


@handover
def after(ex, data):
    ex.options(after=[ex.submit(bump, data)]).submit(int).result()


@handover
def group_with_a_grandchild(ex, data):
    with ex.group() as group:
        group.submit(lambda: ex.submit(bump, data) and None)


@handover
def callback_sets_a_bare_future(ex, data):
    def finish(_):
        bump(data)
        finished.set_result(None)

    finished = runnext.Future()
    ex.submit(int).add_done_callback(finish)
    finished.result()


@handover
def callbacks_count_down_under_a_lock(ex, data):
    def count(future):
        with lock:
            seen.append(future)
            if len(seen) == 2:
                finished.set_result(None)

    seen, lock, finished = [], threading.Lock(), runnext.Future()
    for half in np.split(data, 2):
        ex.submit(bump, half).add_done_callback(count)
    finished.result()


@handover
def spinning_until_cancelled(ex, data):
    def search():
        started.settle()
        bump(data)
        while True:
            runnext.check_cancelled()

    started = runnext.Event()
    with ex.group() as group:
        group.submit(search)
        started.wait()
        group.cancel()


@handover
def event(ex, data):
    ready = runnext.Event()
    ex.submit(lambda: (bump(data), ready.settle()))
    ready.wait()


@handover
def shutdown_of_a_second_executor(ex, data):
    with runnext.Executor(2) as other:
        other.submit(bump, data)


@handover
def failed_cancel(ex, data):
    future = ex.submit(bump, data)
    if future.cancel():
        bump(data)
    else:
        future.result()


@handover
def polling_a_queue(ex, data):
    """The task goes on after its message, so in some schedules only the queue gives an order."""
    mailbox = queue.Queue()
    future = ex.submit(lambda: (bump(data), mailbox.put(None), ex.submit(int).result()))
    while mailbox.empty():
        future.done()


@handover
def standard_pool(ex, data):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        ex.gather([pool.submit(bump, data)]).result()


@handover
def borrowing_tensor(ex, data):
    borrowed = ex.tensor(data, copy=False)
    borrowed[:2] += 1
    ex.submit(bump, writes(borrowed[2:]))
    borrowed.numpy()


@handover
def under_asyncio(ex, data):
    async def main():
        await ex.submit(bump, data)

    asyncio.run(main())


@handover
def under_trio(ex, data):
    async def main():
        async with ex.group() as group:
            group.submit(bump, data)

    trio.run(main)


@gives([3, 3])
def lock_guards_an_array(ex):
    lock, data = threading.Lock(), np.zeros(2)

    def add():
        with lock:
            bump(data)

    ex.gather([ex.submit(add) for _ in range(3)]).result()
    return data.tolist()


@gives([3, 3])
def single_worker_is_a_serial_queue(ex):
    data = np.zeros(2)
    with runnext.Executor(1) as serial:
        for _ in range(3):
            serial.submit(bump, data)
    return data.tolist()


@gives([[0, 0], [1, 1], [2, 2]])
def each_task_gets_the_whole_array_and_keeps_to_its_row(ex):
    def fill_row(table, row):
        table[row] = row
        return table

    table = np.full((3, 2), -1)
    ex.gather([ex.submit(fill_row, table, row) for row in range(3)]).result()
    return table.tolist()


@gives([0, 1, 2])
def own_rows_get_values_that_depend_on_the_schedule(ex):
    tickets, rows = iter(range(3)), np.full(3, -1)

    def take_ticket(row):
        rows[row] = next(tickets)

    list(ex.map(take_ticket, range(3)))
    return sorted(rows.tolist())


@gives([2, 2, 2, 2])
def nested_declarations(ex):
    def divide(part):
        if len(part) == 1:
            return bump(part)
        for half in np.split(part, 2):
            ex.submit(divide, writes(half))

    data = np.zeros(4)
    ex.submit(divide, writes(data))
    ex.submit(bump, writes(data))
    return ex.submit(np.ndarray.tolist, reads(data)).result()


@gives(([5, 14], [10, 11, 12]))
def tensor_views(ex):
    matrix = ex.tensor(np.arange(6.0).reshape(2, 3))
    gram, row = matrix @ matrix.T, matrix[0]
    matrix += 10
    return gram[0].numpy().tolist(), row.numpy().tolist()


@gives([2, 4])
def frame_is_reused_once_released(ex):
    frame, sends = np.zeros(2), []
    for _ in range(2):
        bump(frame)
        sends.append(runnext.SendContext(frame, "sim:0"))
        sends[-1].source_released.wait()
    return [runnext.ReceiveContext(send.result()).result().sum() for send in sends]


@gives([7, 7])
def tensor_goes_between_host_and_device(ex):
    values = ex.tensor(np.ones(2), device="sim:0")
    values += 1
    squares = ex.options(device="sim:0").submit(np.square, values)
    ex.submit(bump, writes(values))
    return (ex.tensor(squares) + values).numpy().tolist()
