"""`runnext race` and the pytest plugin."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap

import pytest
import typer
from typer.testing import CliRunner

from runnext_stress.quoting import shell_command
from runnext_stress.race.command import race
from runnext_stress.race.targets import BadTarget, file_target, module_target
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

COUNTER = """
    import threading
    counts = {"n": 0}
    def bump():
        counts["n"] += 1
    threads = [threading.Thread(target=bump) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts["n"] == 2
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


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(textwrap.dedent(source), "utf-8")


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Runs `runnext race` in this process, which saves starting one."""
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(race)

    def run(command, **files):
        write(tmp_path, files)
        result = CliRunner().invoke(app, shlex.split(command)[2:], catch_exceptions=False)
        return result.exit_code, result.output

    return run


@pytest.fixture
def shell(tmp_path):
    """Runs a command in a process of its own."""

    def run(command, **files):
        write(tmp_path, files)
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


def passes(result, runs):
    code, output = result
    return code == 0 and output.startswith(f"passed under {runs} schedules\n")


def replay_command(output):
    return re.search(r"Replay: (.*)", output)[1]


def test_a_script_is_explored_unchanged_and_its_failure_replays(shell):
    files = {"my script": SCRIPT, "shared": "table = {}"}
    code, output = shell("runnext race 'my script.py' -- \"it's\"", **files)
    assert code == 1
    assert all(x in output for x in ("value None", "'dict.get'", "before 'dict.__setitem__'"))
    assert shell(replay_command(output)) == (1, output)
    assert passes(shell("runnext race 'my script.py' --runs 30 -- --fixed"), 30)


def test_a_script_that_never_shuts_down_and_prints_the_time_is_explored_too(invoke):
    source = """
        import time, numpy as np, runnext, sys
        x, ex = np.zeros(2), runnext.Executor()
        print(time.perf_counter_ns())
        first = ex.submit(x.fill, 1)
        ex.options(after=[first] * len(sys.argv[1:])).submit(x.fill, 2)
    """
    code, output = invoke("runnext race script.py", script=source)
    assert (code, "data race" in output) == (1, True)
    code, output = invoke("runnext race script.py --runs 5 fixed")
    assert (code, "not compared" in output) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "source", "message"),
    [
        ("missing.py", "", "does not exist"),
        ("script.py --switch often", "", "often"),
        ("script.py --include 'a b'", "", "a b"),
        (
            "script.py --switch tasks --runs 2",
            "from threading import *; Thread().start()",
            "does not explore threads",
        ),
        ("script.py --runs 2", "print(1)", "started no thread"),
        ("script.py --replay rn1-abc", "", "damaged"),
    ],
)
def test_misuse_exits_with_2(invoke, arguments, source, message):
    code, output = invoke(f"runnext race {arguments}", script=source)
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
    assert passes(shell("runnext race script.py --runs 9", script=source), 9)


def test_neither_a_log_handler_nor_a_folder_of_modules_carries_a_run_over(shell):
    source = """
        import logging, sys, runnext
        from folder import shared
        logging.basicConfig(stream=sys.stdout)
        with runnext.Executor() as ex:
            ex.submit(shared.table.__setitem__, "key", 1)
            logging.error("value %s", ex.submit(shared.table.get, "key").result())
    """
    code, output = shell("runnext race script.py", script=source, **{"folder/shared": "table = {}"})
    assert (code, "value None" in output) == (1, True)


def test_a_failing_script_shows_what_python_would(invoke):
    source = """
        import sys, runnext
        print("a complaint", file=sys.stderr)
        with runnext.Executor().group() as group:
            group.submit(lambda: 1 / 0)
    """
    code, output = invoke("runnext race script.py", script=source)
    assert (code, "a complaint" in output, "ZeroDivisionError" in output) == (1, True, True)
    assert "attempts.py" not in output


def test_threads_that_a_script_never_joins_are_waited_for(invoke):
    source = """
        from threading import Lock, Thread
        a, b = Lock(), Lock()
        def take(first, second):
            with first, second:
                pass
        Thread(target=take, args=(a, b)).start()
        Thread(target=take, args=(b, a)).start()
    """
    code, output = invoke("runnext race ./-locks.py", **{"-locks": source})
    assert (code, output.startswith("FAILED: deadlock")) == (1, True), output
    assert invoke(replay_command(output)) == (1, output)


def test_a_package_runs_as_under_python_m(invoke):
    main = """
        from . import runs
        runs.append(__name__)
        assert runs == ["__main__"]
    """
    files = {
        "app/__init__": "runs = []",
        "app/__main__": textwrap.dedent(main) + textwrap.dedent(COUNTER),
    }
    code, output = invoke("runnext race -m app", **files)
    assert (code, 'counts["n"] += 1' in output) == (1, True), output
    assert invoke(replay_command(output)) == (1, output)


def test_a_pass_with_fewer_switches_says_what_it_could_not_see(invoke):
    # The plain run could lose an update too, so only the schedules are held to the count.
    source = COUNTER.replace(
        "assert counts", "import sys; assert 'runnext' not in sys.modules or counts"
    )
    result = invoke("runnext race script.py --switch sync --runs 20", script=source)
    assert passes(result, 20), result
    assert "lines" in result[1]


def test_a_library_is_explored_when_it_is_included(invoke):
    source = """
        import collections, threading
        table = collections.UserDict()
        def claim(name):
            winners.append(table.setdefault("owner", name))
        winners = []
        threads = [threading.Thread(target=claim, args=(name,)) for name in "ab"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert winners[0] == winners[1]
    """
    code, output = invoke("runnext race script.py --include collections", script=source)
    assert (code, "self.data[key]" in output) == (1, True), output
    assert invoke(replay_command(output)) == (1, output)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("wait()", "exited with status 1"),
        ("Thread(target=wait).start()", "ended one of its threads"),
    ],
)
def test_a_script_that_fails_only_on_a_real_clock_does_not_pass(invoke, call, message):
    source = f"""
        import time
        from threading import Event, Thread
        done = Event()
        Thread(target=lambda: (time.sleep(3600), done.set()), daemon=True).start()
        def wait():
            assert done.wait(0.01), "too slow"
        {call}
    """
    code, output = invoke("runnext race script.py --runs 3 --timeout 50", script=source)
    assert (code, message in output, "too slow" in output) == (1, True, True), output


def test_a_plain_run_that_takes_too_long_is_stopped_and_mentioned(invoke):
    source = "import threading; threading.Timer(3600, print).start()"
    result = invoke("runnext race script.py --runs 2 --timeout 0.5", script=source)
    assert (passes(result, 2), "did not end" in result[1]) == (True, True), result


def test_os_exit_ends_one_run_and_not_the_search(shell):
    code, output = shell("runnext race script.py", script=f"{COUNTER}\n    import os; os._exit(0)")
    assert (code, "AssertionError" in output) == (1, True), output


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_module", "no module named"),
        ("no_such_package.module", "cannot be imported"),
        ("email", "no __main__"),
        (".relative", "not a module"),
        ("sys", "not a module"),
    ],
)
def test_a_module_that_cannot_run_is_refused(name, message):
    with pytest.raises(BadTarget, match=message):
        module_target(name)


def test_a_file_that_cannot_run_is_refused(tmp_path):
    (tmp_path / "script.py").write_text("def")
    with pytest.raises(BadTarget, match="not valid Python"):
        file_target(tmp_path / "script.py")
    with pytest.raises(BadTarget, match="cannot be read"):
        file_target(tmp_path)


@pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="needs bash")
def test_a_printed_command_is_plain_text_and_gives_a_shell_the_same_words():
    words = ["it's $HOME", "", "\x1b[31m1", "a'\\n\n7", "é\u202e", os.fsdecode(b"\xff")]
    command = shell_command(["printf", "%s\\0", *words])
    assert command.isprintable()
    printed = subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout
    assert printed.split(b"\0")[:-1] == [os.fsencode(word) for word in words]


def test_a_marked_test_is_explored_with_no_option_and_no_fixture(shell):
    source = """
        import threading, pytest

        def count_twice():
            counts = {"n": 0}
            def bump():
                counts["n"] += 1
            threads = [threading.Thread(target=bump) for _ in range(2)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return counts["n"]

        @pytest.mark.runnext_race
        def test_by_option():
            assert count_twice() == 2

        @pytest.mark.runnext_race(switch="sync", runs=5)
        class TestNearest:
            @pytest.mark.runnext_race(switch="lines", runs=100)
            def test_lines(self):
                assert count_twice() == 2

        @pytest.mark.runnext_race(rns=3)
        def test_misspelt():
            pass

        def test_unmarked(runnext_executor):
            assert type(runnext_executor._scheduler).__name__ == "Scheduler"
    """
    code, output = shell("pytest -q --strict-markers", test_it=source)
    assert (code, "2 failed, 1 passed, 1 error in" in output) == (1, True), output
    assert "takes only the keywords" in output
    code, output = shell("pytest -q -rP --runnext-switch sync -k 'option or lines'")
    assert "1 failed, 1 passed" in output, output
    assert "Captured race mode call" in output
    command = replay_command(output)
    code, again = shell(command)
    assert (code, replay_command(again), "1 failed in" in again) == (1, command, True)


def test_the_fixtures_of_a_marked_test_take_part_and_survive_a_deadlock(shell):
    source = """
        import queue, threading, pytest
        pytestmark = pytest.mark.runnext_race(runs=10)
        open_now = []

        @pytest.fixture(autouse=True)
        def outer():
            assert not open_now
            open_now.append(1)
            yield
            open_now.pop()

        @pytest.fixture
        def jobs():
            jobs = queue.Queue()
            def work():
                for job in iter(jobs.get, None):
                    job()
            worker = threading.Thread(target=work)
            worker.start()
            yield jobs
            jobs.put(None)
            worker.join()

        def test_stuck_in_teardown(jobs):
            jobs.put(threading.Event().wait)

        @pytest.mark.timeout(60, method="thread")
        def test_stuck_in_the_call(jobs):
            threading.Event().wait()

        @pytest.mark.timeout(60, method="thread", func_only=True)
        def test_sound(jobs, runnext_executor):
            done = threading.Event()
            runnext_executor.submit(jobs.put, done.set)
            done.wait()
    """
    code, output = shell("pytest -q", test_it=source)
    assert (code, "2 failed, 1 passed in" in output, "deadlock" in output) == (1, True, True), (
        output
    )


@pytest.mark.parametrize(
    "stream",
    [
        "io.TextIOWrapper(sys.stdout.buffer)",
        "io.TextIOWrapper(sys.stdout.detach())",
        "open(sys.stdout.fileno(), 'w'); atexit.register(sys.stdout.close)",
        "sys.stdout; atexit.register(sys.stdout.close)",
    ],
)
def test_a_script_may_replace_or_close_its_standard_output(invoke, stream):
    printing = COUNTER.replace('assert counts["n"] == 2', 'print(counts["n"])')
    source = f"\n    import atexit, io, sys; sys.stdout = {stream}{printing}"
    code, output = invoke("runnext race script.py", script=source)
    assert (code, "this one: ['1']" in output) == (1, True), output


def test_a_failure_that_an_earlier_run_caused_is_not_blamed_on_the_schedule(invoke):
    code, output = invoke("runnext race script.py", script="import os; os.mkdir('made')")
    assert (code, "state that one run leaves for the next" in output) == (1, True), output


def test_the_report_shows_the_read_that_went_stale(invoke):
    split = 'seen = counts["n"]\n        counts["m"] = 0\n        counts["n"] = seen + 1'
    _, output = invoke("runnext race script.py", script=COUNTER.replace('counts["n"] += 1', split))
    table = output.partition("as they ran:")[2].partition("It happens")[0]
    assert table.count('seen = counts["n"]') == 2, output


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_stopping_the_command_ends_its_plain_run(shell, tmp_path, name):
    source = f"""
        import os, pathlib, signal, sys, threading
        threading.Thread().start()
        if "runnext" not in sys.modules:
            pathlib.Path("pid").write_text(str(os.getpid()))
            os.kill(os.getppid(), signal.{name})
            threading.Event().wait({PATIENCE})
    """
    code, output = shell(f"runnext race script.py --runs 1 --timeout {PATIENCE}", script=source)
    assert (code, output.strip()) == (130, "")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
