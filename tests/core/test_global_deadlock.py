"""Waits that nobody is left to end. Each is in a process of its own, as pytest has threads."""

import os
import textwrap

import pytest

from support import run_child

pytestmark = pytest.mark.not_in_race_mode

PRELUDE = """
import os, signal, threading, time
import runnext
from runnext import Channel, DeadlockError
from runnext.core import global_deadlock
from runnext.core.process import PROCESS

global_deadlock._MIN_DELAY = global_deadlock._MAX_DELAY = 0.002
looks, snapshot = [], global_deadlock._snapshot
global_deadlock._snapshot = lambda schedulers: looks.append(0) or snapshot(schedulers)

def outlast_the_watch():
    count = len(looks) + 80  # more than the monitor takes to go to sleep
    while len(looks) < count:
        time.sleep(0.001)
"""


def run(source):
    return run_child(PRELUDE + textwrap.dedent(source))


def test_hopeless_waits_fail_and_an_idle_service_is_spared():
    child = run("""
        try:
            Channel().send(1)
        except DeadlockError as error:
            assert "the thread 'MainThread' waits to send to the channel made at" in str(error)
        else:
            assert False

        unheard = runnext.timer(3600)
        with runnext.Executor(2) as ex:
            jobs = Channel()
            service = ex.submit(jobs.areceive)
            for way in (Channel().receive, Channel().areceive):
                error = ex.options(name="stuck").submit(way).exception()
                assert type(error) is DeadlockError and "'stuck' waits to receive" in str(error)
            jobs.send(7)
            assert service.result() == 7

            threading.Thread(target=outlast_the_watch).start()  # it ends, and has not helped
            try:
                with ex.group(limit=1) as group:
                    group.submit(jobs.receive)
                    group.submit(jobs.send, 1)
            except* DeadlockError as errors:
                assert "for room in a group with limit=1" in str(errors.exceptions[0])
            else:
                assert False
            left = ex.submit(jobs.areceive)
        assert type(left.exception()) is DeadlockError
    """)
    assert (child.returncode, child.stderr) == (0, "")


def test_no_false_alarm_while_anything_could_help():
    child = run("""
        channel = Channel()

        def help():
            outlast_the_watch()
            channel.send(1)

        def blocked_help():
            with runnext.blocking():
                help()

        with runnext.Executor(2) as ex:
            threading.Thread(target=help, daemon=True).start()
            ex.submit(channel.areceive).result()
            for helper in (help, blocked_help):
                ex.submit(helper)
                channel.receive()

            ex.options(after=runnext.timer(0.25)).submit(channel.send, 1)
            channel.receive()
            ex.submit(lambda: runnext.Event().wait(0.25) or channel.send(1))
            channel.receive()

            if hasattr(signal, "setitimer"):
                signal.signal(signal.SIGALRM, lambda *_: channel.close())
                signal.setitimer(signal.ITIMER_REAL, 0.25)
                assert list(channel) == []
    """)
    assert (child.returncode, child.stderr) == (0, "")


def test_the_exit_waits_for_awaited_timers_only_and_fails_stuck_tasks():
    child = run("""
        async def sleep():
            await runnext.timer(0.2)
            print("woke")

        ex, unheard = runnext.Executor(2), runnext.timer(3600)
        ex.submit(sleep)
        ex.options(name="parked").submit(Channel().areceive)
        ex.options(name="suspended").submit(Channel().receive)
    """)
    assert (child.returncode, child.stdout) == (0, "woke\n")
    assert "'parked' failed" in child.stderr
    assert "'suspended' failed" in child.stderr
    assert "DeadlockError" in child.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_none_of_the_parents_waiters_or_timers():
    child = run("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        channel, pending, held = Channel(1), runnext.timer(3600), Channel()
        (holder := threading.Thread(target=held._lock.acquire)).start()
        holder.join()
        with runnext.Executor(1) as ex:
            future = ex.options(timeout=3600).submit(channel.receive)
            while not ex._scheduler.pool.suspended:
                time.sleep(0.001)
            if not (pid := os.fork()):
                held.close()
                assert list(held) == []
                channel.send("child")
                assert channel.receive(0) == "child"
                assert "forked" in str(pending.exception(0))
                runnext.timer(0.001).result()
                try:
                    channel.receive()
                except DeadlockError:
                    os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
            channel.send("parent")
            assert (future.result(), pending.done()) == ("parent", False)
    """)
    assert (child.returncode, child.stderr) == (0, "")


def test_each_deadlock_is_logged_three_times_however_many_tasks_it_fails():
    child = run("""
        for _ in range(2):
            with runnext.Executor(2) as ex:
                futures = [ex.submit(Channel().areceive) for _ in range(50)]
            assert all("DeadlockError" in repr(future) for future in futures)
    """)
    assert child.returncode == 0, child.stderr
    assert child.stderr.count("nobody read its error") == 2 * 3
