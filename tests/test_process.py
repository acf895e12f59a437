"""Exit and fork, each in a process of its own."""

import os
import textwrap

import pytest

from runnext_devices.sync.platform import SYSTEM
from support import run_child

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")


def test_ctrl_c_at_exit_names_the_task_and_ends_the_process():
    child = run_child("""
        import signal, threading, time, runnext
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ex = runnext.Executor(1)

        def never_returns():
            while not ex._scheduler.closed:
                time.sleep(0.001)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threading.Event().wait()

        ex.options(name="stuck\\x1b[2J").submit(never_returns)
        ex.submit(print, "queued")
    """)
    assert "interrupted at exit, with tasks unfinished:" in child.stderr
    assert "1 task 'stuck\\x1b[2J', submitted at <string>:" in child.stderr
    assert child.stdout == ""


@pytest.mark.parametrize("executor", ["ex", "runnext.Executor(1)"])
@pytest.mark.parametrize(
    ("register", "expected"),
    [
        ("threading._register_atexit", "7"),
        ("atexit.register", "cannot schedule new futures after interpreter shutdown"),
    ],
)
def test_a_submit_from_an_exit_hook_gives_a_result_or_a_clear_error(executor, register, expected):
    child = run_child(f"""
        import atexit, threading, runnext
        ex = runnext.Executor(1)
        ex.submit(int).result()

        @{register}
        def hook():
            try:
                print({executor}.submit(abs, -7).result())
            except RuntimeError as error:
                print(error)
    """)
    assert (child.returncode, child.stdout, child.stderr) == (0, f"{expected}\n", "")


def test_an_exit_hook_can_still_read_tensors():
    child = run_child("""
        import atexit, numpy as np, runnext
        ex = runnext.Executor(2)
        ones = ex.tensor(np.ones((600, 600)))
        square = ones @ ones
        atexit.register(lambda: print((square @ ones).numpy()[0, 0]))
    """)
    assert (child.returncode, child.stdout, child.stderr) == (0, "360000.0\n", "")


FORKING = """
import os, sys, threading, time, warnings
import numpy as np
import runnext

warnings.filterwarnings("ignore", ".*multi-threaded.*")
sys.stdout.reconfigure(line_buffering=True)

def outcome(wait):
    try:
        return wait()
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def forked():
    '''True in the child, which then exits in the ordinary way. The parent waits for that.'''
    pid = os.fork()
    assert pid == 0 or os.waitpid(pid, 0)[1] == 0
    return pid == 0
"""
UNFINISHED = "RuntimeError: the task was unfinished when the process forked"


def printed_by(program):
    child = run_child(FORKING + textwrap.dedent(program))
    assert (child.returncode, child.stderr) == (0, "")
    return child.stdout.splitlines()


@needs_fork
def test_the_child_of_an_idle_parent_has_a_working_executor():
    assert printed_by("""
        with runnext.Executor(2) as ex:
            barrier = threading.Barrier(2)
            meet = lambda: sorted(ex.gather([ex.submit(barrier.wait) for _ in "ab"]).result())
            meet()
            finished, ones = ex.submit(abs, -7), ex.tensor(np.ones((600, 600)))
            finished.result()
            who = "child" if forked() else "parent"
            print(who, meet(), ex.submit(str, finished).result(), (ones @ ones).numpy()[0, 0])
    """) == ["child [0, 1] 7 600.0", "parent [0, 1] 7 600.0"]


@needs_fork
def test_the_child_of_a_busy_parent_runs_none_of_its_tasks():
    assert printed_by("""
        with runnext.Executor(1) as ex:
            started, release, gate = threading.Event(), threading.Event(), runnext.Future()
            ran, array = [], np.zeros(2)

            async def parks():
                ran.append(await gate + " async")

            parked, suspended = ex.submit(parks), ex.submit(gate.result)
            running = ex.submit(lambda x: started.set() or release.wait(), runnext.writes(array))
            started.wait()
            queued, blocked = ex.submit(ran.append, "queued"), ex.submit(ran.append, gate)
            queued.add_done_callback(lambda _: ran.append("callback"))
            tensor = ex.tensor(running, spec=runnext.TensorSpec((), bool)) + 1
            if forked():
                gate.set_result("blocked")
                waits = [x.result for x in (parked, suspended, running, queued, blocked)]
                print({outcome(wait) for wait in (*waits, tensor.numpy)})
                print(ex.submit(len, runnext.writes(array)).result())
            else:
                release.set()
                queued.result()
                gate.set_result("blocked")
        print(sorted(ran))
    """) == [str({UNFINISHED}), "2", "[]", "['blocked', 'blocked async', 'callback', 'queued']"]


@needs_fork
def test_a_group_that_is_open_across_a_fork_does_not_wait_for_the_parent_s_tasks():
    assert printed_by("""
        release = threading.Event()
        with runnext.Executor(1) as ex:
            def block():
                with ex.group() as group:
                    group.submit(release.wait)
                    if not forked():
                        release.set()
            print(outcome(block))
    """) == ["ExceptionGroup: errors in a runnext group (1 sub-exception)", "None"]


@needs_fork
def test_a_task_can_fork():
    assert printed_by("""
        with runnext.Executor(1) as ex:
            def task():
                if forked():
                    print(ex.submit(abs, -7).result())
                    os._exit(0)
                return "parent"
            print(ex.submit(task).result())
    """) == ["7", "parent"]


@needs_fork
def test_an_inherited_gpu_gives_an_error_and_the_parent_keeps_it():
    pending, later, on_host, parents = printed_by("""
        gpu = runnext.SimulatedDevice()
        with runnext.Executor(2, devices=[gpu]) as ex:
            with gpu.paused():
                doubled = ex.tensor(np.ones(2), device=gpu) * 2
                if forked():
                    print(outcome(doubled.numpy))
                    print(outcome(lambda: (ex.tensor(np.ones(2), device=gpu) * 2).numpy()))
                    print(np.sin(ex.tensor(np.zeros(100_000))).numpy().sum())
                    sys.exit()
            print(doubled.numpy())
    """)
    assert "fork" in pending
    assert later.startswith("DeviceError")
    assert "a GPU does not survive fork" in later
    assert (on_host, parents) == ("0.0", "[2. 2.]")


@needs_fork
def test_an_inherited_event_fails_if_it_was_pending():
    assert printed_by("""
        pending, done = runnext.Event(), runnext.Event()
        done.settle()
        if forked():
            print(done.wait(), outcome(pending.wait))
    """) == ["True RuntimeError: the event was pending when the process forked"]


@needs_fork
@pytest.mark.skipif(not SYSTEM.has_gil, reason="fork can leave the lock of any busy dict held")
def test_forks_at_random_moments_of_a_busy_executor():
    assert printed_by("""
        with runnext.Executor(2) as ex:
            stop, latest, parent = threading.Event(), [], os.getpid()
            ones, strays = ex.tensor(np.ones((200, 200))), []

            def step(*inputs):
                if os.getpid() != parent:
                    strays.append(1)

            def churn():
                while not stop.is_set():
                    first = ex.submit(step, ones @ ones)
                    latest[:] = [first, *[ex.submit(step, first) for _ in range(20)]]
                    ex.gather(latest).result()

            churning = ex.submit(churn)
            for _ in range(40):
                if forked():
                    assert (ones @ ones).numpy()[0, 0] == 200
                    assert all(future.done() for future in latest)
                    ex.shutdown()
                    os._exit(len(strays))
            stop.set()
            print(churning.result())
    """) == ["None"]


@pytest.mark.skipif(SYSTEM.has_gil, reason="needs free-threaded Python")
def test_the_gil_stays_off():
    unforced = {key: value for key, value in os.environ.items() if key != "PYTHON_GIL"}
    child = run_child("import runnext, sys; print(sys._is_gil_enabled())", env=unforced)
    assert (child.stdout, child.stderr) == ("False\n", "")
