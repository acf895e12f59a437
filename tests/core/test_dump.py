"""`runnext.dump()` and `RUNNEXT_DUMP`."""

import _thread
import os
import re
import signal
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest

import runnext
from runnext.core import stacks
from runnext.tracing.dump_signal import signal_named
from runnext_devices.sync.platform import SYSTEM
from support import PATIENCE, make_cheap, run_child, until, workers_held

pytestmark = [pytest.mark.not_in_race_mode, pytest.mark.exact_order]
needs_signals = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="no SIGUSR1 here")


def shows(pattern):
    until(lambda: re.search(pattern, runnext.dump()))


def test_each_kind_of_wait_is_named_with_its_stack(ex):
    channel = runnext.Channel()

    async def values():
        yield await channel.areceive()

    async def parks():
        async for _ in values():
            pass

    def sleeps():
        runnext.timer(3600).result()

    first = ex.options(name="first\x1b").submit(parks)
    ex.submit(sleeps), ex.submit(abs, first)
    (thread := threading.Thread(target=runnext.select, args=(channel, first), name="T")).start()
    shows(
        r"'first\\x1b', submitted at .*test_dump.py:\d+: waiting\n"
        r" +waits to receive from the channel made at .*\n.*\.parks\n"
        + r".*\.values\n"
        * SYSTEM.has_gil
    )
    shows(r"waits for a timer of 3600 s\n.*\bsleeps\n")
    shows(r"'abs', .*: not started\n +waits for the task 'first\\x1b'")
    shows(r"thread 'T': waiting\n +waits to receive .*, or for the task")
    channel.send(1)
    thread.join()


def test_a_task_that_runs_inline_has_its_own_stack():
    def outer():
        return ex.submit(inner).result()

    def inner():
        return runnext.dump()

    with runnext.Executor(1, inline=True) as ex:
        text = ex.submit(outer).result()
    assert re.search(r"waits for the task '.*inner'\n.*\.outer\n.*result\n  1 task", text)
    assert re.search(r"inner', .*: running\n.*\.inner\n", text)


def test_like_tasks_and_the_calls_of_a_map_are_counted(ex):
    with workers_held(ex):
        for number in range(3000):
            ex.options(name=f"job {number}").submit(int)
        make_cheap(ex, abs)
        results = ex.map(abs, range(10_000))
        text = runnext.dump()
    assert "3,000 tasks 'job 0', 'job 1', 'job 2', 'job 3', and 2,996 other names" in text
    assert "10,000 calls 'abs'" in text
    assert text.count("'job") == 4
    results.close()


def test_it_works_at_every_step_of_a_submit_while_another_thread_holds_the_locks(single):
    texts = []
    with workers_held(single):
        sys.setprofile(lambda *_: texts.append(runnext.dump()))
        try:
            single.options(timeout=3600).submit(abs, single.submit(int))
        finally:
            sys.setprofile(None)
        scheduler = single._scheduler
        with scheduler.pool.lock, scheduler.transition_lock, threading._active_limbo_lock:
            done = threading.Event()
            _thread.start_new_thread(lambda: (runnext.dump(), done.set()), ())
            assert done.wait(PATIENCE)
    assert "'abs'" not in texts[0]
    assert "'abs'" in texts[-1]


def test_without_the_gil_no_other_thread_s_frames_are_followed(monkeypatch):
    scope = {"gate": threading.Event()}
    exec(compile("def n\u00e9(): gate.wait()", "d\u00e9j\u00e0 \u4e2d.py", "exec"), scope)
    gate, thread = scope["gate"], threading.Thread(target=scope["n\u00e9"])
    current_frames = stacks._current_frames

    def with_no_callers():
        frames = current_frames().items()
        names = ("f_code", "f_lasti", "f_globals")
        return {n: SimpleNamespace(**{x: getattr(f, x) for x in names}) for n, f in frames}

    monkeypatch.setattr(stacks, "SYSTEM", SimpleNamespace(has_gil=False))
    monkeypatch.setattr(stacks, "_current_frames", with_no_callers)
    thread.start()
    try:
        shows(r"blocked on a lock.*\n +d\u00e9j\u00e0 \u4e2d.py:1 in n\u00e9\n.*wait\n.*\.wait")
        packages = [x.package for x in stacks.frames_by_thread()[thread.ident]]
        assert packages == ["", "threading", "threading"]
    finally:
        gate.set()
        thread.join()


def test_it_keeps_no_variable_alive(no_collector):
    def call():
        value = set()
        runnext.dump()
        return weakref.ref(value)

    assert call()() is None


@needs_signals
def test_how_a_signal_may_be_named():
    for text in ("SIGUSR1", " usr1 ", str(int(signal.SIGUSR1))):
        assert signal_named(text) == signal.SIGUSR1
    for text in ("usr9", "-1", "999", "KILL", "segv"):
        with pytest.raises(ValueError, match="RUNNEXT_DUMP must name a signal"):
            signal_named(text)


@needs_signals
@pytest.mark.parametrize(
    "start", ["load()", "t = threading.Thread(target=load); t.start(); t.join()"]
)
def test_the_signal_prints_the_dump_while_the_main_thread_is_deaf(start):
    child = run_child(
        f"""
        import os, signal, threading
        load = lambda: __import__("runnext")
        {start}
        import runnext
        print(threading.active_count())
        signal.raise_signal(signal.SIGUSR1)
        reading, writing = os.pipe()
        os.dup2(writing, 2)
        ex = runnext.Executor(1)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

        def press():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
            signal.raise_signal(signal.SIGUSR1)
            return os.read(reading, 1 << 16)

        print(b"1 task 'press'" in ex.submit(press).result())
        """,
        env={**os.environ, "RUNNEXT_DUMP": "usr1"},
    )
    assert child.stdout == "1\nTrue\n"
    assert "<module>" in child.stderr
