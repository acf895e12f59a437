"""Tasks that wait for tasks."""

import asyncio
import concurrent.futures as cf
import sys
import threading

import pytest
import trio

import runnext
from runnext_devices.sync.platform import Platform
from support import PATIENCE, executor, run_child, until, workers_held


@pytest.fixture
def inlining():
    with runnext.Executor(1, inline=True) as ex:
        yield ex


def under_blocking(ex):
    child = ex.submit(abs, -7)
    with runnext.blocking(), runnext.blocking():
        return child.result()


async def await_child(ex):
    return await ex.submit(abs, -7)


def on_event(ex):
    event = runnext.Event()
    ex.submit(event.settle)
    return 7 * event.wait()


def first_of(done):
    return next(iter(done)).result(0)


WAYS = {
    "result": lambda ex: ex.submit(abs, -7).result(),
    "timed result": lambda ex: ex.submit(abs, -7).result(PATIENCE),
    "exception": lambda ex: ex.submit(abs, -7).exception() or 7,
    "wait": lambda ex: first_of(cf.wait([ex.submit(abs, -7)]).done),
    "wait for first": lambda ex: first_of(
        cf.wait([ex.submit(abs, -7)], None, "FIRST_COMPLETED")[0]
    ),
    "as_completed": lambda ex: first_of(cf.as_completed([ex.submit(abs, -7)])),
    "map": lambda ex: sum(ex.map(abs, [-3, -4])),
    "dependant": lambda ex: ex.submit(abs, ex.submit(int, "-7")).result(),
    "gather": lambda ex: sum(ex.gather([ex.submit(abs, -3), 4]).result()),
    "blocking": under_blocking,
    "event": on_event,
    "async def": await_child,
    "trio inside": lambda ex: trio.run(await_child, ex),
    "asyncio inside": lambda ex: asyncio.run(await_child(ex)),
}


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_one_worker_can_wait_for_its_child(way, inline):
    with runnext.Executor(1, inline=inline) as ex:
        assert ex.submit(WAYS[way], ex).result(PATIENCE) == 7
        assert ex.stats().loans == 0


@pytest.mark.parametrize(
    ("inline", "timeout", "same"), [(True, None, True), (True, 60, False), (False, None, False)]
)
def test_only_an_untimed_wait_runs_the_child_itself(inline, timeout, same):
    def parent():
        return ex.submit(threading.get_ident).result(timeout) == threading.get_ident()

    with runnext.Executor(1, inline=inline) as ex:
        assert ex.submit(parent).result() is same


def test_a_waiter_never_runs_an_unrelated_task(inlining):
    def parent():
        signal = runnext.Future()
        unrelated = inlining.submit(lambda: signal.set_result(threading.get_ident()))
        return signal.result() != threading.get_ident() and unrelated.result() is None

    assert inlining.submit(parent).result()


def test_nothing_runs_inline_under_an_event_loop(inlining):
    async def inside():
        return inlining.submit(threading.get_ident).result() != threading.get_ident()

    assert inlining.submit(trio.run, inside).result()
    assert inlining.submit(lambda: asyncio.run(inside())).result()


def test_an_inlined_task_keeps_most_of_the_recursion_limit(inlining):
    def recurse(depth, then):
        return recurse(depth - 1, then) if depth else then()

    deep = sys.getrecursionlimit() * 2 // 3
    child = lambda: inlining.submit(recurse, deep, lambda: "bottom").result()  # noqa: E731
    for caller_depth in (0, 200, deep):
        assert inlining.submit(recurse, caller_depth, child).result() == "bottom"


def test_nested_waits_fit_small_thread_stacks():
    child = run_child("""
        import runnext, threading
        threading.stack_size(192 * 1024)
        ex = runnext.Executor(2, inline=True)
        nest = lambda depth: depth and 1 + ex.submit(nest, depth - 1).result()
        print(ex.submit(nest, 500).result())
    """)
    assert (child.stdout, child.stderr) == ("500\n", "")


def test_a_timed_wait_in_a_task_times_out_and_the_task_goes_on(single):
    def impatient():
        never = runnext.Future()
        with pytest.raises(TimeoutError):
            never.result(0.01)
        return cf.wait([never], 0.01).not_done == {never}, never._listeners

    assert single.submit(impatient).result() == (True, [])


def test_a_callback_can_wait_for_a_dependant_of_its_future(single):
    seen = runnext.Future()
    with workers_held(single):
        source = single.submit(int, "3")
        source.add_done_callback(lambda _: seen.set_result(dependant.result()))
        dependant = single.submit(abs, source)
    assert seen.result(PATIENCE) == 3


def test_waits_across_executors(single):
    with runnext.Executor(1) as other:

        def there_and_back():
            return other.submit(lambda: single.submit(abs, -7).result()).result()

        assert single.submit(there_and_back).result(PATIENCE) == 7


@pytest.mark.parametrize(
    ("inline", "n", "answer", "cap"), [(True, 22, 17711, 64), (False, 18, 2584, 500)]
)
def test_recursive_fib_stays_under_the_thread_cap(inline, n, answer, cap):
    child = run_child(f"""
        import runnext
        def fib(n):
            if n < 2:
                return n
            a, b = ex.submit(fib, n - 1), ex.submit(fib, n - 2)
            return a.result() + b.result()
        with runnext.Executor(2, inline={inline}, max_threads={cap}) as ex:
            print(ex.submit(fib, {n}).result())
    """)
    assert (child.stdout.strip(), child.stderr) == (str(answer), "")


CHAIN = """
    import runnext
    def parent(depth):
        return ex.submit(parent, depth - 1).result() + 1 if depth else 0
    with runnext.Executor(2, inline={inline}, max_threads={cap}) as ex:
        try:
            print(ex.submit(parent, {depth}).result())
        except RuntimeError as error:
            print(error)
        print(ex.submit(abs, -1).result(), ex.stats().peak_threads <= {cap})
"""


@pytest.mark.parametrize(("inline", "depth"), [(True, 5000), (False, 300)])
def test_a_long_chain_of_waiting_parents_finishes(inline, depth):
    child = run_child(CHAIN.format(cap=1000, inline=inline, depth=depth))
    assert child.stdout.split() == [str(depth), "1", "True"]


def test_past_max_threads_a_wait_fails_clearly_and_the_executor_goes_on():
    message, after = run_child(CHAIN.format(cap=10, inline=False, depth=20)).stdout.splitlines()
    assert "max_threads=10" in message
    assert after == "1 True"


def test_spare_threads_end_after_a_burst(ex):
    signal = runnext.Future()
    futures = [ex.submit(signal.result) for _ in range(100)]
    until(lambda: len(ex._scheduler.pool.suspended) == 100)
    signal.set_result(1)
    assert sum(future.result() for future in futures) == 100
    until(lambda: ex.stats().threads < 40)


class Stingy(Platform):
    def __init__(self, allowance):
        super().__init__()
        self.allowance = allowance

    def start_thread(self, body, name, *, daemon):
        if not daemon:
            if not self.allowance:
                raise RuntimeError("can't start new thread")
            self.allowance -= 1
        return super().start_thread(body, name, daemon=daemon)


def test_a_submit_that_can_get_no_thread_raises():
    with executor(1, platform=Stingy(0)) as ex, pytest.raises(RuntimeError, match="start a thread"):
        ex.submit(int)


def test_dependants_that_can_get_no_thread_fail():
    with executor(1, platform=Stingy(0)) as ex:
        future = gate = runnext.Future()
        for _ in range(5000):
            future = ex.submit(abs, future)
        gate.set_result(1)
        assert "start a thread" in str(future.exception(0))


def test_a_wait_that_can_get_no_thread_raises():
    with executor(1, platform=Stingy(1), inline=False) as ex:
        with pytest.raises(RuntimeError, match="another thread"):
            ex.submit(lambda: ex.submit(int).result()).result()
        assert ex.submit(abs, -1).result() == 1


def test_blocking_outside_a_task_does_nothing():
    with runnext.blocking():
        assert threading.current_thread() is threading.main_thread()


def test_a_block_left_open_by_a_generator_ends_with_its_task(single):
    def generator():
        with runnext.blocking():
            yield

    def leave_open():
        suspended = generator()
        next(suspended)
        return suspended

    single.submit(leave_open).result().close()
    assert single.submit(lambda: single.submit(abs, -7).result(PATIENCE)).result() == 7


def test_a_waiters_exception_is_not_the_context_of_the_task_it_waits_for(inlining):
    def parent():
        try:
            raise KeyError
        except KeyError:
            return inlining.submit(int, "x").exception()

    assert inlining.submit(parent).result().__context__ is None
