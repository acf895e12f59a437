"""Cases for the queues, parking, the monitor and shutdown."""

from contextlib import suppress

from interleaving.workshop import Workshop
from runnext.core import monitor
from runnext_devices.sync.waiting import Latch
from support import make_cheap


def push_and_park(stage):
    shop = Workshop(stage, 1)
    shop.warm_up()
    with stage.exploring():
        shop.ex.submit(shop.costly, "a").result()
        shop.ex.submit(shop.costly, "b").result()
    shop.finish("ab")


def cheap_push_and_park(stage):
    """The producer skips the unpark while it sees a worker awake."""
    shop = Workshop(stage, 2)
    shop.warm_up()
    with stage.exploring():
        shop.ex.submit(shop.cheap, "a").result()
        shop.ex.submit(shop.cheap, "b").result()
    shop.finish("ab")


def two_producers_start_threads(stage):
    shop = Workshop(stage, 1)
    with stage.exploring():
        stage.spawn(shop.ex.submit, shop.costly, "a")
        shop.ex.submit(shop.costly, "b")
        stage.settle()
    assert shop.pool.threads_started == 1, "more threads than workers"
    shop.finish("ab")


def costly_tasks_wake_each_worker(stage):
    """Each holds its worker until the other has started."""
    shop = Workshop(stage, 2)
    shop.warm_up()
    started = {"a": Latch(stage), "b": Latch(stage)}

    def meet(name, other):
        started[name].set()
        started[other].block(None)
        shop.costly(name)

    with stage.exploring():
        shop.ex.submit(meet, "a", "b")
        shop.ex.submit(meet, "b", "a")
        stage.settle()
    shop.finish("ab")


def _stalled_parent(stage, workers, capacity, children, last_child):
    """A task that has queued `children`, and submits one more once the latch is set."""
    shop = Workshop(stage, workers, capacity=capacity, slow_tasks=True)
    shop.warm_up()
    go_on = Latch(stage)

    def parent():
        for name in children:
            shop.ex.submit(shop.cheap, name)  # so that no thief wakes before the search begins
        go_on.block(None)
        shop.ex.submit(shop.costly, last_child)

    shop.ex.submit(parent)
    stage.settle()
    return shop, go_on


def _steal_first(stage, workers, names):
    shop, go_on = _stalled_parent(stage, workers, 4, names[:-1], names[-1])
    with stage.exploring():
        shop.pool.unpark_all()
        go_on.set()
        stage.settle()
    shop.finish(names)


def steal_and_pop(stage):
    _steal_first(stage, 2, "abc")


def two_thieves(stage):
    _steal_first(stage, 3, "abcde")


def overflow_and_steal(stage):
    shop, go_on = _stalled_parent(stage, 2, 2, "abc", "d")
    with stage.exploring():
        go_on.set()
        shop.pool.unpark_all()
        stage.settle()
    shop.finish("abcd")


def dependants_overflow(stage):
    """One result readies more tasks than the slot and the queue hold."""
    shop = Workshop(stage, 2)
    shop.warm_up(arm_monitor=True)
    source = shop.ex.submit(shop.cheap, "s")
    for name in "abcd":
        shop.ex.submit(shop.costly, name, source)
    with stage.exploring():
        stage.settle()
    shop.finish("sabcd")


def park_for_the_gil(stage):
    """Under the GIL, a worker that sees another on cheap tasks leaves the rest to it."""
    shop = Workshop(stage, 2, slow_tasks=True)
    shop.warm_up()
    first, second = shop.pool.workers
    first.ticks = second.ticks = 100  # as after a long streak of cheap tasks
    first.next_review = 102  # after one task, by when the second worker is up
    for name in "ab":
        shop.ex.submit(shop.cheap, name)
    shop.pool.unpark_all()
    with stage.exploring():
        stage.settle()
    shop.finish("ab")


def monitor_dozes_off(stage):
    """Only the monitor can get a worker for a cheap task behind one that does not end."""
    shop = Workshop(stage, 2)
    shop.warm_up()
    release = Latch(stage)
    shop.ex.submit(make_cheap(shop.ex, release.block), None)
    shop.scheduler.monitor.arm()
    for _ in range(monitor._LINGER_TICKS - 2):
        stage.settle()
        stage.advance(monitor._MAX_DELAY)
    stage.settle()
    assert shop.scheduler.monitor.armed, "the monitor should have one visit left"
    with stage.exploring():
        stage.advance(monitor._MAX_DELAY)
        stage.spawn(shop.ex.submit, shop.cheap, "a")
        stage.settle()
    stage.sleep(3 * monitor._MAX_DELAY)
    shop.check_ran("a")
    release.set()
    shop.finish("a")


def submit_and_shutdown(stage):
    shop = Workshop(stage, 1)
    shop.warm_up()
    accepted, ran_by_then = [], []

    def close():
        shop.ex.shutdown()
        ran_by_then.extend(shop.ran)

    with stage.exploring():
        closer = stage.spawn(close)
        with suppress(RuntimeError):
            shop.ex.submit(shop.costly, "a")
            accepted.append("a")
        closer.join()
        stage.settle()
    assert ran_by_then == accepted, "a task ran after shutdown had returned"
    shop.finish(accepted)


def shutdown_and_park(stage):
    shop = Workshop(stage, 2)
    shop.warm_up()
    shop.ex.submit(shop.costly, "a")
    with stage.exploring():
        shop.shut_down()
    shop.check_ran("a")


def cancelling_shutdown(stage):
    shop = Workshop(stage, 1)
    shop.warm_up()
    first = shop.ex.submit(shop.costly, "a")
    futures = {"a": first, "b": shop.ex.submit(shop.costly, "b", first)}
    with stage.exploring():
        shop.shut_down(cancel_futures=True)
    assert all(future.done() for future in futures.values()), "shutdown left a task pending"
    shop.check_ran([name for name, future in futures.items() if not future.cancelled()])


CASES = [
    push_and_park,
    cheap_push_and_park,
    two_producers_start_threads,
    costly_tasks_wake_each_worker,
    steal_and_pop,
    two_thieves,
    overflow_and_steal,
    dependants_overflow,
    park_for_the_gil,
    monitor_dozes_off,
    submit_and_shutdown,
    shutdown_and_park,
    cancelling_shutdown,
]
