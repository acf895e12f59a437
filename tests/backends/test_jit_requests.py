"""The compiling thread, the cache and the lifetime of code."""

import os
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

from jit_rig import Run, check
from runnext.backends import jit
from runnext.backends.jit import compiler, machine
from support import PATIENCE, run_child

pytest.importorskip("llvmlite")
pytestmark = pytest.mark.not_in_race_mode


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    jit.wait()
    monkeypatch.setattr(compiler, "_cache", {})
    monkeypatch.setattr(compiler, "_has_failed", False)


def unary(ufunc, dtype="f8", uniform=False, **options):
    run = Run(**options)
    run.outputs.append(run.add(ufunc, run.input(dtype, uniform)))
    return run


@pytest.mark.parametrize("off", ["0", " 0 ", "off", "False"])
def test_the_environment_is_read_at_each_call(monkeypatch, off):
    monkeypatch.setenv("RUNNEXT_JIT", off)
    assert not jit.is_available()
    monkeypatch.delenv("RUNNEXT_JIT")
    assert jit.is_available()


def test_an_equal_run_is_answered_at_once_whatever_its_buffers_and_shapes():
    owner = unary(np.sqrt).compile().owner
    ((_, again),) = unary(np.sqrt, first_buffer=9, size=70).request()
    assert again is owner
    for other in (unary(np.square), unary(np.sqrt, "f4"), unary(np.sqrt, uniform=True)):
        assert other.compile().owner is not owner


def test_requests_return_while_the_thread_is_busy_and_the_queue_is_bounded():
    entered, go = threading.Event(), threading.Event()
    jit.request(*unary(np.sqrt).arguments, lambda *_: (entered.set(), go.wait(PATIENCE)))
    assert entered.wait(PATIENCE)
    answers = [unary(np.square).request() for _ in range(compiler.MAX_QUEUED + 5)]
    assert not any(answers)
    go.set()
    jit.wait()
    assert [*map(len, answers)] == [1] * compiler.MAX_QUEUED + [0] * 5
    assert len({x[0] for x in answers if x}) == 1


def test_code_lives_as_long_as_its_owner(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CACHED", 1)
    run = unary(np.sqrt)
    loop = run.compile()
    for ufunc in (np.square, np.floor):
        unary(ufunc).compile()
    check(run, loop, [np.arange(50.0)], 50)
    owner = weakref.ref(loop.owner)
    del loop
    assert owner() is None
    engine = machine._unused[-1]
    unary(np.ceil).compile()
    assert engine.closed


def test_failures_are_logged_once_and_harm_nothing(caplog):
    answers = [unary(ufunc).request() for ufunc in (np.exp, np.exp, np.log)]
    run = unary(np.sqrt)
    check(run, run.compile(), [np.arange(9.0)], 9)
    assert not any(answers)
    assert [x.name for x in caplog.records] == ["runnext"]


def test_a_callback_that_raises_stops_no_other(caplog):
    jit.request(*unary(np.sqrt).arguments, lambda *_: 1 / 0)
    unary(np.square).compile()
    assert "ZeroDivisionError" in caplog.text


def output_of(source):
    """`chain(n)` is a run of `n` ops, and `inside` is set once LLVM is in use."""
    prelude = f"""
        import os, sys, threading, warnings
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        import numpy as np
        from jit_rig import Run, check
        from runnext.backends import jit
        from runnext.backends.jit import machine

        inside, host = threading.Event(), machine._host
        machine._host = lambda: inside.set() or host()

        def chain(length):
            run = Run()
            value = first = run.input("f8")
            for _ in range(length):
                value = run.add(np.add, value, first)
            run.outputs.append(value)
            return run
    """
    child = run_child(prelude + source)
    assert (child.returncode, child.stderr) == (0, "")
    return child.stdout.split()


def test_nothing_is_imported_or_started_before_a_request_and_the_thread_ends():
    assert output_of("""
        import runnext_devices.sync.service_thread
        runnext_devices.sync.service_thread._LINGER = 0.01
        jit.is_available()
        print(jit.can_compile(chain(1).nodes[0]), "llvmlite" in sys.modules)
        print(threading.active_count())
        chain(1).compile()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
    """) == ["True", "False", "1"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_both_sides_go_on_after_a_fork_in_mid_import_and_in_mid_compilation():
    assert (
        output_of("""
        warnings.simplefilter("ignore", DeprecationWarning)
        old = None
        for length in (300, 301):
            inside.clear()
            answers = chain(length).request()
            inside.wait()
            pid = os.fork()
            run = chain(length - 299)
            check(run, run.compile(), [np.arange(40.0)], 40)
            if old:
                check(*old, [np.arange(40.0)], 40)
            if not pid:
                os._exit(0)
            print(os.waitpid(pid, 0)[1], len(answers))
            old = run, run.compile()
    """)
        == ["0", "1"] * 2
    )


def test_an_exit_waits_for_one_compilation_and_drops_the_rest():
    assert output_of("""
        import atexit
        runs = [chain(300 + n) for n in range(100)]
        answers = [run.request() for run in runs]
        inside.wait()
        atexit._run_exitfuncs()
        print(machine._in_llvm.acquire(blocking=False))
        jit.wait()
        print(all(answers))
    """) == ["True", "False"]


def test_an_exit_in_mid_compilation_is_clean():
    assert not output_of("""
        chain(1).compile()
        inside.clear()
        chain(500).request()
        inside.wait()
    """)
