import concurrent.futures as cf

import pytest

import runnext
from support import PATIENCE, until, workers_held

WAITS = {
    "result": lambda future: future.result(),
    "wait": lambda future: first(cf.wait([future]).done),
    "first completed": lambda future: first(cf.wait([future], None, cf.FIRST_COMPLETED).done),
    "as_completed": lambda future: first(cf.as_completed([future])),
}


def first(done):
    return next(iter(done)).result()


def assert_deadlocked(futures, *names):
    for future in futures:
        error = future.exception(PATIENCE)
        assert isinstance(error, runnext.DeadlockError)
        assert all(name in str(error) for name in names)


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("way", WAITS)
def test_a_cycle_names_its_tasks(way, workers, inline):
    ring = []
    with runnext.Executor(workers, inline=inline) as ex:
        with workers_held(ex):
            for index, name in enumerate(("ant", "bee", "cat")):
                ring.append(ex.options(name=name).submit(lambda i: WAITS[way](ring[i - 1]), index))
        assert_deadlocked(ring, "'ant'", "'bee'", "'cat'")
        assert ex.submit(abs, -1).result() == 1


def test_a_task_that_waits_for_itself_is_named_by_its_function(single):
    def narcissus():
        return future.result()

    with workers_held(single):
        future = single.submit(narcissus)
    assert_deadlocked([future], "narcissus")


def test_a_cycle_through_dependencies(single):
    with workers_held(single):
        head = tail = single.options(name="head").submit(lambda: tail.result())
        for _ in range(5000):
            tail = single.submit(abs, tail)
    assert_deadlocked([head, tail], "'head'", "more)")


def test_a_cycle_of_async_tasks(single):
    async def await_other(index):
        return await pair[index]

    with workers_held(single):
        pair = [single.submit(await_other, 1), single.submit(await_other, 0)]
    assert_deadlocked(pair, "await_other")


def test_a_cycle_across_executors(single):
    with runnext.Executor(1) as other:
        with workers_held(single), workers_held(other):
            here = single.options(name="here").submit(lambda: there.result())
            there = other.options(name="there").submit(here.result)
        assert_deadlocked([here, there], "'here'", "'there'")


def searched(ex):
    """Wait until the monitor has looked at every wait that has begun."""
    until(lambda: ex._scheduler.pool.suspended and not ex._scheduler.monitor.armed)


@pytest.mark.parametrize("kind", [runnext.Future, cf.Future])
def test_a_wait_for_any_is_no_deadlock_while_one_future_can_finish(single, kind):
    way_out = kind()
    with workers_held(single):
        future = single.submit(lambda: first(cf.as_completed([future, way_out])))
    searched(single)
    way_out.set_result("free")
    assert future.result(PATIENCE) == "free"


def test_it_becomes_one_when_that_future_has_finished(single):
    last_hope = runnext.Future()
    with workers_held(single):
        future = single.submit(lambda: cf.wait([future, last_hope], None, cf.FIRST_EXCEPTION))
    searched(single)
    last_hope.set_result(None)
    assert_deadlocked([future])


def test_a_cycle_with_a_timeout_is_left_to_time_out(single):
    with workers_held(single):
        future = single.submit(lambda: future.result(0.05))
    assert isinstance(future.exception(PATIENCE), TimeoutError)


def test_a_bystander_gets_the_result_of_a_task_that_recovers(single):
    def recover():
        try:
            future.result()
        except runnext.DeadlockError:
            return "recovered"

    with workers_held(single):
        bystander = single.submit(lambda: future.result())
        future = single.submit(recover)
    assert bystander.result(PATIENCE) == "recovered"
