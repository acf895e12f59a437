"""Cases for finishing, waiting, cancelling, suspending and groups."""

import concurrent.futures

import runnext
from interleaving.workshop import Workshop
from runnext.core.picker import SLICE_SECONDS
from runnext_devices.sync.waiting import Parker
from support import fail


def finish_and_wait(stage):
    shop = Workshop(stage, 1)
    shop.warm_up()
    heard = []
    future = shop.ex.submit(shop.costly, "a")
    with stage.exploring():
        stage.spawn(future.add_done_callback, lambda done: heard.append(done.result()))
        assert future.result() == "a", "the result was read before it was written"
        stage.settle()
    assert heard == ["a"], f"the callback heard {heard}"
    shop.finish("a")


def finish_and_depend(stage):
    shop = Workshop(stage, 2)
    shop.warm_up(arm_monitor=True)
    inputs = [shop.ex.submit(shop.costly, name) for name in "ab"]
    with stage.exploring():
        values = shop.ex.gather(inputs).result()
    assert values == ["a", "b"], f"a task was given {values}"
    shop.finish("ab")


def finish_and_standard_wait(stage):
    shop = Workshop(stage, 1)
    shop.warm_up()
    future = shop.ex.submit(shop.costly, "a")
    with stage.exploring():
        done, _ = concurrent.futures.wait([future])
    assert done == {future}, "the wait ended early"
    shop.finish("a")


def _cancel(stage, cancellers):
    """The first of them moves before the worker, unless it is the only one."""
    shop = Workshop(stage, 1)
    shop.warm_up()
    answers, heard = [], []
    future = shop.ex.submit(shop.costly, "a")
    future.add_done_callback(heard.append)

    def cancel():
        answers.append(future.cancel())

    with stage.exploring():
        stage.spawn(cancel)
        for _ in range(cancellers - 1):
            cancel()
        stage.settle()
    assert answers == [future.cancelled()] * cancellers, f"{future}, but cancel() said {answers}"
    assert heard == [future], f"the callback heard {heard}"
    shop.finish("" if future.cancelled() else "a")


def cancel_and_start(stage):
    _cancel(stage, cancellers=1)


def two_cancels_and_start(stage):
    _cancel(stage, cancellers=2)


def _wait_for_child(stage, workers, wait, **options):
    shop = Workshop(stage, workers, **options)
    shop.warm_up(arm_monitor=True)

    def parent():
        return shop.costly("parent", wait(shop.ex.submit(shop.costly, "child")))

    future = shop.ex.submit(parent)
    with stage.exploring():
        future.result()
        stage.settle()
    assert shop.ran == ["child", "parent"], f"ran {shop.ran}"
    shop.finish(["child", "parent"])


def suspend_and_resume(stage):
    _wait_for_child(stage, 2, runnext.Future.result)


def hand_off_and_back(stage):
    _wait_for_child(stage, 1, runnext.Future.result)


def inline_and_steal(stage):
    _wait_for_child(stage, 2, runnext.Future.result, inline=True)


def hand_back_past_blockers(stage):
    """The parent holds a lock that two queued tasks want, so it must never lose its worker."""
    shop = Workshop(stage, 2)
    shop.warm_up(arm_monitor=True)
    locks = [Parker(stage), Parker(stage)]

    def parent():
        child = shop.ex.submit(shop.costly, "child")
        for lock in locks:
            shop.ex.submit(lock.park)
        shop.costly("parent", child.result())
        for lock in locks:
            lock.unpark()

    future = shop.ex.submit(parent)
    with stage.exploring():
        future.result()
    assert not shop.pool.extras_made, "it took an extra worker"
    shop.finish(["child", "parent"])


def resume_from_outside(stage):
    """Two suspended tasks want the one worker back, and a new task is due its fair turn."""
    shop = Workshop(stage, 1)
    event = runnext.Event(_platform=stage)
    for name in "ab":
        shop.ex.submit(lambda name: shop.costly(name, event.wait()), name)
    stage.settle()
    stage.now += 2 * SLICE_SECONDS
    with stage.exploring():
        shop.ex.submit(shop.costly, "c")
        event.settle()
        stage.settle()
    shop.finish("abc")


def timeout_and_resume(stage):
    shop = Workshop(stage, 1)
    event = runnext.Event(_platform=stage)
    shop.ex.submit(lambda: shop.costly("a", event.wait(timeout=0.0001)))
    stage.settle()
    with stage.exploring():
        stage.advance(0.0001)
        event.settle()
        stage.settle()
    shop.finish("a")


def await_and_finish(stage):
    shop = Workshop(stage, 2)
    shop.warm_up()

    async def parent():
        return shop.costly("parent", await shop.ex.submit(shop.costly, "child"))

    shop.ex.submit(parent)
    with stage.exploring():
        stage.settle()
    shop.finish(["child", "parent"])


def group_exit_and_finish(stage):
    """A member adds another while the block is ending."""
    shop = Workshop(stage, 1)
    shop.warm_up()
    with stage.exploring(), shop.ex.group() as group:
        group.submit(lambda: group.submit(shop.costly, "a"))
    shop.check_ran("a")
    shop.finish("a")


def group_exit_and_failure(stage):
    shop = Workshop(stage, 1)
    shop.warm_up()
    error, raised = ValueError(), ()
    try:
        with stage.exploring(), shop.ex.group() as group:
            group.submit(fail, error)
            sibling = group.submit(shop.costly, "a")
    except ExceptionGroup as errors:
        raised = errors.exceptions
    assert raised == (error,), f"the group raised {raised}"
    assert sibling.cancelled(), f"a later member outlived the failure: {sibling}"
    shop.finish("")


def group_exit_and_late_submit(stage):
    shop = Workshop(stage, 1)
    shop.warm_up()
    accepted = []

    def latecomer():
        try:
            group.submit(shop.costly, "a")
        except RuntimeError:
            return
        accepted.append("a")

    with stage.exploring():
        with shop.ex.group() as group:
            stage.spawn(latecomer)
        ran_by_then = shop.ran.copy()
        stage.settle()
    assert ran_by_then == accepted, f"accepted {accepted}, but the block saw {ran_by_then} run"
    shop.finish(accepted)


def event_and_shutdown(stage):
    """Shutdown waits for the task behind a device's event."""
    shop = Workshop(stage, 1)
    event = runnext.Event(_platform=stage)
    shop.ex.options(after=event).submit(shop.costly, "a")
    with stage.exploring():
        stage.spawn(event.settle)
        stage.spawn(shop.ex.shutdown).join()
    shop.check_ran("a")


CASES = [
    finish_and_wait,
    finish_and_depend,
    finish_and_standard_wait,
    cancel_and_start,
    two_cancels_and_start,
    suspend_and_resume,
    hand_off_and_back,
    hand_back_past_blockers,
    inline_and_steal,
    resume_from_outside,
    timeout_and_resume,
    await_and_finish,
    group_exit_and_finish,
    group_exit_and_failure,
    group_exit_and_late_submit,
    event_and_shutdown,
]
