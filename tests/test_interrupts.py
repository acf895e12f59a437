import subprocess
import sys

import pytest

import interrupting


def count_interrupts(*arguments):
    command = [sys.executable, interrupting.__file__, *arguments]
    child = subprocess.run(command, capture_output=True, text=True, timeout=500)
    last_line = child.stdout.splitlines()[-1]
    assert (child.returncode, child.stderr) == (0, ""), last_line
    return int(last_line)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("action", interrupting.ACTIONS)
def test_ctrl_c_at_each_step_leaves_the_executor_consistent(action):
    assert count_interrupts("everywhere", action) > 50


@pytest.mark.timeout(600)
def test_ten_thousand_signals_at_random_times_leave_the_executor_consistent():
    assert count_interrupts("randomly", "10000") == 10_000
