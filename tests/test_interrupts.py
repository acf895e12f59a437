import _thread
import subprocess
import sys
import threading

import pytest

import interrupting
import runnext
from runnext_devices.sync import waiting
from support import until


@pytest.mark.parametrize("timeout", [None, 1e6])
def test_a_wait_sees_a_signal_that_did_not_wake_it(ctrl_c, monkeypatch, timeout):
    monkeypatch.setattr(waiting, "_HAS_GIL", False)
    future, main = runnext.Future(), threading.get_ident()

    def interrupt():
        park = waiting.Parker.park.__code__
        until(lambda: future._listeners and sys._current_frames()[main].f_code is park)
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        future.result(timeout)


def count_interrupts(*arguments):
    command = [sys.executable, interrupting.__file__, *arguments]
    child = subprocess.run(command, capture_output=True, text=True, timeout=500)
    last_line = child.stdout.splitlines()[-1]
    assert (child.returncode, child.stderr) == (0, ""), last_line
    return int(last_line)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("action", interrupting.ACTIONS)
def test_ctrl_c_at_each_step_leaves_the_executor_consistent(action):
    assert count_interrupts("everywhere", action) > 50


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ten_thousand_signals_at_random_times_leave_the_executor_consistent():
    assert count_interrupts("randomly", "10000") == 10_000
