"""`runnext race` and the pytest plugin, each in a process of its own."""

import re
import shlex
import subprocess
import sys
import textwrap

import pytest

from support import PATIENCE

MODULES = {"runnext": "runnext_stress", "pytest": "pytest"}

SCRIPT = """
    import sys, runnext, shared
    def main(fixed):
        with runnext.Executor(2) as ex:
            put = ex.submit(shared.table.__setitem__, "key", 1)
            get = ex.options(after=[put] * fixed).submit(shared.table.get, "key")
            print("value", get.result())
    if __name__ == "__main__":
        sys.exit(main(sys.argv[1:] == ["--fixed"]))
"""

TESTS = """
    import numpy as np, pytest, runnext

    @pytest.fixture
    def x():
        return np.zeros(4)

    @pytest.fixture(scope="module")
    def once():
        with open("setups", "a") as file:
            print("set up", file=file)

    @pytest.mark.parametrize("label", ["a b; c"])
    def test_racy(runnext_executor, label):
        order = []
        with runnext_executor.group() as group:
            group.submit(order.append, 1)
            group.submit(order.append, 2)
        assert order == [1, 2]

    def test_sound(runnext_executor, x, once):
        runnext_executor.submit(np.add, x, 1, out=runnext.writes(x)).result()
        assert x.sum() == 4

    def test_skipped(runnext_executor):
        pytest.skip("not today")

    def test_unrelated():
        pass
"""


@pytest.fixture
def shell(tmp_path):
    def run(command, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source), "utf-8")
        program, *words = shlex.split(command)
        child = subprocess.run(
            [sys.executable, "-m", MODULES[program], *words],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        return child.returncode, child.stdout + child.stderr

    return run


def replay_command(output):
    return re.search(r"Replay: (.*)", output)[1]


def test_a_script_is_explored_unchanged_and_its_failure_replays(shell):
    files = {"my script": SCRIPT, "shared": "table = {}"}
    code, output = shell("runnext race 'my script.py' -- \"it's\"", **files)
    assert code == 1
    assert all(x in output for x in ("value None", "'dict.get'", "before 'dict.__setitem__'"))
    assert shell(replay_command(output)) == (1, output)
    assert shell("runnext race 'my script.py' --runs 30 -- --fixed") == (
        0,
        "passed under 30 schedules\n",
    )


def test_a_script_that_never_shuts_down_and_prints_the_time_is_explored_too(shell):
    source = """
        import time, numpy as np, runnext, sys
        x, ex = np.zeros(2), runnext.Executor()
        print(time.perf_counter_ns())
        first = ex.submit(x.fill, 1)
        ex.options(after=[first] * len(sys.argv[1:])).submit(x.fill, 2)
    """
    code, output = shell("runnext race script.py", script=source)
    assert (code, "data race" in output) == (1, True)
    code, output = shell("runnext race script.py --runs 5 fixed")
    assert (code, "not compared" in output) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "source", "message"),
    [
        ("missing.py", "", "does not exist"),
        ("script.py", "def", "not valid Python"),
        ("script.py --runs 2", "print(1)", "made no runnext.Executor"),
        ("script.py --replay rn1-abc", "", "damaged"),
    ],
)
def test_misuse_exits_with_2(shell, arguments, source, message):
    code, output = shell(f"runnext race {arguments}", script=source)
    assert code == 2
    assert message in " ".join(output.replace("│", " ").split())


def test_a_failing_test_prints_the_command_that_repeats_it(shell, tmp_path):
    code, output = shell("pytest -q --runnext-race 20", test_it=TESTS)
    assert (code, "1 failed, 2 passed, 1 skipped" in output) == (1, True), output
    assert "assert [2, 1] == [1, 2]" in output
    assert (tmp_path / "setups").read_text() == "set up\n"
    command = replay_command(output)
    code, again = shell(command)
    assert (code, replay_command(again), "1 failed in" in again) == (1, command, True)
    token = command.split()[-1]
    code, output = shell(f"pytest -q --runnext-replay {token}")
    assert "1 failed, 1 passed, 2 skipped" in output
    code, output = shell(f"pytest -q -k sound --runnext-replay {token}")
    assert (code, "another program" in output) == (1, True)
    code, output = shell(f"pytest -q --runnext-replay {token[:-1]}")
    assert (code, "damaged" in output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_a_test_that_deadlocks_fails_and_the_next_one_runs(shell):
    source = """
        import runnext
        def test_stuck(runnext_executor):
            runnext_executor.submit(abs, runnext.Future()).result()
        def test_next(runnext_executor):
            assert runnext_executor.submit(abs, -1).result() == 1
    """
    code, output = shell("pytest -q --runnext-race 5", test_it=source)
    assert (code, "1 failed, 1 passed in" in output, "deadlock" in output) == (1, True, True)


def test_the_plugin_is_inert_unless_asked_for(shell):
    source = """
        import sys
        def test_nothing_is_loaded():
            assert not {"numpy", "runnext"} & set(sys.modules)
        def test_a_plain_executor(runnext_executor):
            assert type(runnext_executor._scheduler).__name__ == "Scheduler"
    """
    code, output = shell("pytest -q", test_it=source)
    assert (code, "2 passed" in output) == (0, True), output


def test_each_schedule_gets_a_new_instance_and_any_kind_of_failure_counts(shell):
    source = """
        import queue, time, unittest, pytest

        def in_order(ex):
            order = []
            ex.gather([ex.submit(order.append, 1), ex.submit(order.append, 2)]).result()
            return order == [1, 2]

        class TestState:
            def test_attribute(self, runnext_executor):
                runnext_executor.submit(setattr, self, "value", 1)
                runnext_executor.submit(getattr, self, "value").result()

        class TestUnit(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def keep(self, runnext_executor):
                self.ex = runnext_executor
            def test_order(self):
                self.assertTrue(in_order(self.ex))

        @pytest.fixture
        def prepared(runnext_executor):
            assert in_order(runnext_executor)
        def test_setup(prepared):
            pass

        def test_blocks_by_itself(runnext_executor):
            queue.Queue().get()

        @pytest.mark.xfail(strict=True)
        def test_known(runnext_executor):
            assert in_order(runnext_executor)
    """
    code, output = shell("pytest -q --runnext-race 20 --runnext-timeout 1", test_it=source)
    assert (code, "3 failed, 1 xfailed, 1 error in" in output) == (1, True), output
    replayable = set(re.findall(r"Replay: pytest \S*::(\w+)", output))
    assert replayable == {"test_attribute", "test_order", "test_setup", "test_blocks_by_itself"}


def test_a_script_finds_its_surroundings_as_under_python(shell):
    source = """
        import atexit, dataclasses, faulthandler, os, pickle, runnext, trio
        os.chdir(os.path.dirname(__file__))
        faulthandler.enable()
        atexit.register(print, "goodbye")
        @dataclasses.dataclass
        class Point:
            x: int
        ex = runnext.Executor()
        async def main():
            print(await ex.submit(abs, -1))
        trio.run(main)
        ex.submit(pickle.dumps, Point(1))
    """
    assert shell("runnext race script.py --runs 9", script=source) == (
        0,
        "passed under 9 schedules\n",
    )


def test_neither_a_log_handler_nor_a_folder_of_modules_carries_a_run_over(shell, tmp_path):
    source = """
        import logging, sys, runnext
        from folder import shared
        logging.basicConfig(stream=sys.stdout)
        with runnext.Executor() as ex:
            ex.submit(shared.table.__setitem__, "key", 1)
            logging.error("value %s", ex.submit(shared.table.get, "key").result())
    """
    (tmp_path / "folder").mkdir()
    code, output = shell("runnext race script.py", script=source, **{"folder/shared": "table = {}"})
    assert (code, "value None" in output) == (1, True)


def test_a_failing_script_shows_what_python_would(shell):
    source = """
        import sys, runnext
        print("a complaint", file=sys.stderr)
        with runnext.Executor().group() as group:
            group.submit(lambda: 1 / 0)
    """
    code, output = shell("runnext race script.py", script=source)
    assert (code, "a complaint" in output, "ZeroDivisionError" in output) == (1, True, True)
    assert "attempts.py" not in output
