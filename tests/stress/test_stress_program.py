"""`runnext stress` on a user's script or command."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from typer.testing import CliRunner

from runnext_stress.cli import app
from runnext_stress.stress.program import output, process
from runnext_stress.stress.program.invocation import Invocation
from runnext_stress.stress.program.process import Outcome, ProgramProcess
from runnext_stress.stress.program.signature import signature
from support import PATIENCE, until


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    # A relative entry would be lost with the folder.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.chdir(tmp_path)


def stress(*arguments):
    return CliRunner().invoke(app, ["stress", *arguments], catch_exceptions=False)


def report(*arguments):
    result = stress("--json", "--seed", "1", *arguments)
    data = json.loads(result.stdout)
    assert result.exit_code == {"passed": 0, "failed": 1}[data["verdict"]]
    return data


def only_failure(*words):
    [failure] = report("--runs", "1", "--", *words)["failures"]
    return json.loads(Path(failure["file"]).read_text())


def script(code, name="app.py"):
    Path(name).write_text(textwrap.dedent(code))
    return name


def has_ended(pid):
    """An orphan stays a zombie where nothing reaps it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        return False


@pytest.fixture
def timeout_once_ready(monkeypatch):
    """A run's time is up as soon as it has made the file `ready`."""
    read_until = ProgramProcess._read_until

    def patched(self, is_done, seconds):
        if is_done == self._has_exited:
            return read_until(self, Path("ready").exists, PATIENCE)
        return read_until(self, is_done, seconds)

    monkeypatch.setattr(ProgramProcess, "_read_until", patched)
    monkeypatch.setattr(process, "_DUMP_SECONDS", PATIENCE)


def test_like_failures_are_counted_together_and_each_is_saved(monkeypatch):
    monkeypatch.setenv("RUNNEXT_RACE", "1")
    app_py = script("""
        import os, sys, time
        assert "RUNNEXT_RACE" not in os.environ and sys.argv[1:] == ["--faults", "--"]
        seed = int(os.environ["RUNNEXT_SHUFFLE"])
        assert seed % 2, (object(), time.time())
        assert seed != 3
    """)
    data = report(app_py, "--runs", "5", "--processes", "2", "--", "--faults", "--")
    assert (data["runs"], data["failure_rate"]) == (5, 0.6)
    assert [kind["count"] for kind in data["kinds"]] == [2, 1]
    seeds = [json.loads(Path(x["file"]).read_text())["seed"] for x in data["failures"]]
    assert sorted(seeds) == [2, 3, 4]
    refused = stress("--replay", data["failures"][0]["file"])
    assert (refused.exit_code, "'replay'" in refused.output) == (2, True)


def test_runs_overlap():
    os.mkfifo("meeting")
    meet = '[ "$RUNNEXT_SHUFFLE" = 1 ] && : < meeting || : > meeting'
    assert report("--runs=2", "--processes=2", "--", "sh", "-c", meet)["verdict"] == "passed"


def test_the_text_shows_each_kind_once_and_stops_at_enough_failures():
    result = stress(
        "--max-failures=3", "--processes=1", "--", "sh", "-c", r"printf '\033[2J\377\n'; exit 3"
    )
    assert result.exit_code == 1
    assert result.output.count("| \\x1b[2J\\xff") == 1
    assert "3 runs, 3 failed (100.0%)\nkind 1, 3 failed (100.0%): exited with" in result.output
    assert "\x1b" not in result.output


def test_both_commands_give_a_shell_the_same_words():
    words = ["it's", "$(x) `y` *", "", "a\nb\x1b[2J\\'!1", "\udcff\u202eé", "--", "--faults"]
    show = ["sh", "-c", 'printf "%s\\0" "$RUNNEXT_SHUFFLE" "$@"', "sh"]
    plan = Invocation((*show, *words), 7, timeout=9)

    def printed(command):
        assert command.isprintable()
        program = f'runnext() {{ printf "%s\\0" "$@"; }}; {command}'
        return os.fsdecode(subprocess.check_output(["bash", "-c", program])).split("\0")[:-1]

    assert printed(plan.command()) == ["7", *words]
    again = report(*printed(plan.replay())[1:])
    assert again["runs"] == 1
    assert again["settings"] == {"program": [*plan.words], "seed": 7, "timeout": 9}


def test_a_flood_keeps_its_ends_and_input_is_empty():
    failure = only_failure("sh", "-c", "echo first; cat; yes | head -c 9000000; echo last; exit 1")
    lines = failure["output"]
    assert (lines[0], lines[-1]) == ("first", "last")
    assert f"[{9_000_011 - 2 * output.KEPT_BYTES:,} bytes left out]" in lines


def test_a_grandchild_that_holds_the_pipe_is_ended_with_its_run():
    failure = only_failure("sh", "-c", "sleep 1000 & echo $!; exit 1")
    assert failure["verdict"] == "wrong"
    until(lambda: has_ended(*failure["output"]))


def test_a_timeout_ends_a_program_that_ignores_signals(monkeypatch):
    monkeypatch.setattr(process, "_DUMP_SECONDS", 0)
    data = report("--runs=1", "--timeout=1", "--", "sh", "-c", "trap '' USR1 TERM; yes")
    assert data["failures"][0]["problems"] == ["did not end within 1 s"]


@pytest.mark.usefixtures("timeout_once_ready")
def test_a_hang_shows_the_threads_of_every_python_under_a_shell():
    script("""
        import os, threading, time
        def stuck():
            print(os.getpid())
            open("ready", "w").close()
            while True: time.sleep(0.01)
        if os.fork():
            os.wait()
        threading.Thread(target=stuck).start()
        while True: time.sleep(0.01)
    """)
    failure = only_failure("sh", "-c", '"$0" app.py; true', sys.executable)
    assert failure["verdict"] == "hung"
    assert "stuck (app.py)" in failure["problems"][0]
    assert sum(line.startswith("Process ") for line in failure["dump"]) == 2
    until(lambda: has_ended(failure["output"][0]))


HANG = """
    import os, threading, time, runnext
    {}
    def stuck():
        open("ready", "w").close()
        threading.Event().wait()
    runnext.Executor(1).submit(stuck)
    while True: time.sleep(0.01)
"""


@pytest.mark.usefixtures("timeout_once_ready")
def test_the_dump_arrives_though_standard_error_is_redirected():
    failure = only_failure(script(HANG.format("os.dup2(os.open(os.devnull, os.O_WRONLY), 2)")))
    assert any("1 task 'stuck'" in line for line in failure["dump"])


@pytest.mark.usefixtures("timeout_once_ready")
def test_a_python_that_ignores_the_environment_still_gives_the_dump():
    start = f"import sys; sys.path[:] = {sys.path!r}; import os, runnext\n"
    leave = "write = os.write; os.write = lambda *args: (write(*args), os._exit(0))"
    script(start + textwrap.dedent(HANG.format(leave)))
    failure = only_failure(sys.executable, "-E", "app.py")
    assert any("1 task 'stuck'" in line for line in failure["output"])


def test_a_crash_names_its_line_and_the_users_sitecustomize_runs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    script("MARK = 1", "sitecustomize.py")
    app_py = script("""
        import os, resource, sys
        assert sys.modules["sitecustomize"].MARK
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    """)
    failure = only_failure(app_py)
    assert (failure["verdict"], failure["status"]) == ("crashed", -signal.SIGABRT)
    assert failure["problems"][0].endswith("in <module>, line 5")


def test_an_exception_in_a_thread_is_pointed_out():
    app_py = script("import threading; threading.Thread(target=int, args='x').start()")
    assert "1 printed a traceback and passed" in stress(app_py, "--runs=1").output


def test_a_program_that_disappears_ends_the_run():
    Path(script('#!/bin/sh\nrm "$0"', "once")).chmod(0o700)
    data = report("--processes=1", "./once")
    assert (data["runs"], data["verdict"]) == (1, "failed")
    assert data["problems"] == ["cannot start './once': No such file or directory"]


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGINT,
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, marks=pytest.mark.slow),
    ],
)
def test_a_signal_gives_a_summary_and_leaves_no_process(number):
    program = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
    program += "import runnext_stress.__main__"
    hang = "trap '' INT TERM; sleep 1000 & touch $!.pid $$.pid; wait"
    words = [sys.executable, "-c", program, "stress", "--processes=2", "--", "sh", "-c", hang]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as command:
        try:
            until(lambda: len([*Path().glob("*.pid")]) == 4)
        finally:
            command.send_signal(number)
        assert command.communicate(timeout=PATIENCE)[0].endswith("0 failed (0.0%)\ninterrupted\n")
    assert command.returncode == 130
    until(lambda: all(has_ended(path.stem) for path in Path().glob("*.pid")))


def traceback(line, error, library_line=1):
    return (
        f'Traceback (most recent call last):\n  File "app.py", line {line}, in f\n    g()\n'
        f'  File "/usr/lib/python3.11/queue.py", line {library_line}, in get\n{error}\nnote'
    )


def as_member(text):
    group = "  + Exception Group Traceback (most recent call last):\n  | ExceptionGroup: 1\n"
    return group + textwrap.indent(text, "    | ") + "\n    +------"


@pytest.mark.parametrize(
    ("first", "like", "unlike"),
    [
        ("<a at 0x7f3a> took 1.5s", "<a at 0x55fe01> took 12s", "<b at 0x7f3a> took 1.5s"),
        ("12:00:01,5 no /tmp/ab/x", "9:10:11,250 no /tmp/cd_e/x", "12:00:01,5 no /etc/ab/x"),
        ("off by -1e-05 in tmpab_cdefg", "off by 0.5 in tmpzyxwvuts", "off by far"),
        (traceback(3, "KeyError: a"), traceback(3, "KeyError: b", 9), traceback(4, "KeyError: a")),
        [as_member(traceback(3, x)) for x in ("KeyError: a", "KeyError: b", "OSError: a")],
        [f"FAILED t.py::test_{x}\n1 failed in 2s" for x in ("1 - a", "1 - b", "2 - a")],
    ],
    ids=["addresses", "times and paths", "numbers", "tracebacks", "groups", "pytest"],
)
def test_what_makes_failures_alike(first, like, unlike):
    def key(text, status=1):
        return signature(Outcome(status, text.splitlines(), []), 1).key

    assert key(first) == key(like)
    assert key(first) not in (key(unlike), key(first, status=2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py", "no script 'absent.py'"),
        ("-- [/absent]", "cannot start '[/absent]': No such file"),
        ("-- ./", "cannot start './': Permission denied"),
        ("--seed 0 -- true", "0 turns shuffling off"),
        ("--size 5 --tasks 5 --faults -- true", "leave out --size, --faults, --tasks"),
        ("--replay x --max-growth 1MiB --mode race true", "out --mode, --max-growth, --replay"),
    ],
)
def test_misuse(arguments, message):
    result = stress(*arguments.split())
    assert result.exit_code == 2
    assert message in " ".join(re.sub(r"│|\x1b\[[0-9;]*m", "", result.output).split())
