"""Progress bars, `RUNNEXT_SCHEDTRACE` and reprs."""

import io
import os
import re
import sys
import threading

import numpy as np
import pytest

import runnext
from against_numpy import pending
from support import PATIENCE, fail, run_child, until, workers_held


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def screen(monkeypatch):
    """Gives the bars as they were last drawn. pytest sets `sys.stderr` anew after fixtures run."""
    stream = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")

    def last_drawing():
        return re.sub(r"\x1b\[[?0-9;]*[a-zA-Z]", "", stream.getvalue().rpartition("\r")[2])

    last_drawing.attach = lambda: monkeypatch.setattr(sys, "stderr", stream)
    yield last_drawing
    until(lambda: all(x.name != "runnext-progress" for x in threading.enumerate()))


def test_gather_counts_its_items_as_they_end(ex, screen):
    screen.attach()
    first, second = runnext.Future(), runnext.Future()
    tensor, release = pending(ex, np.ones(1))
    gathered = ex.gather([first, second, tensor, "plain"], progress="loading")
    second.set_result(2)
    until(lambda: re.match("loading: .* 2/4", screen()))
    first.set_result(1)
    release()
    assert gathered.result() == [1, 2, np.ones(1), "plain"]
    until(lambda: re.fullmatch("loading: 100%.* 4/4 .*\n", screen()))


@pytest.mark.parametrize("end", ["fails", "is cancelled", "is refused"])
def test_the_bar_ends_with_a_gather_that(ex, screen, end):
    screen.attach()
    if end == "fails":
        assert ex.gather([ex.submit(fail, KeyError())], progress=True).exception()
    elif end == "is cancelled":
        assert ex.gather([runnext.Future()], progress=True).cancel()
    else:
        ex.shutdown()
        with pytest.raises(RuntimeError, match="shutdown"):
            ex.gather([runnext.Future()], progress=True)
    until(lambda: screen().endswith("\n"))


def test_a_group_counts_its_tasks_and_theirs(ex, screen):
    screen.attach()
    release = threading.Event()
    with ex.group(progress="\x1b[2J") as group:
        group.submit(lambda: ex.submit(release.wait, PATIENCE))
        until(lambda: " 1/2 " in screen())
        release.set()
    until(lambda: re.fullmatch(r"'\\x1b\[2J': 100%.* 2/2 .*\n", screen()))


@pytest.mark.parametrize("title", ["[red]a[/red]", "[/]", ":smile: {task}"])
def test_a_title_is_no_markup(ex, screen, title):
    screen.attach()
    ex.gather([1], progress=title).result()
    until(lambda: screen().startswith(f"{title}: 100%") and screen().endswith("\n"))


def test_a_long_title_leaves_room_for_the_counts(ex, screen):
    screen.attach()
    ex.gather([1], progress="word " * 40).result()
    until(lambda: " 1/1 " in screen() and screen().count("word") == 40)


def test_bars_that_are_open_together_have_a_line_each(ex, screen):
    screen.attach()
    streams, first, second = (sys.stdout, sys.stderr), runnext.Future(), runnext.Future()
    ex.gather([first], progress="one")
    until(lambda: "one:" in screen())
    ex.gather([second, 2], progress="two")
    until(lambda: re.fullmatch("one: .* 0/1 .*\ntwo: .* 1/2 .*", screen()))
    assert (sys.stdout, sys.stderr) == streams
    first.set_result(1)
    until(lambda: re.fullmatch("two: .* 1/2 .*", screen()))
    second.set_result(1)
    until(lambda: re.fullmatch("two: 100%.* 2/2 .*\n", screen()))


def test_a_pipe_gets_one_plain_line():
    child = run_child("import runnext; runnext.Executor().gather([1], progress='a').result()")
    assert re.fullmatch("a: 100%[^\r\x1b\n]* 1/1 [^\r\x1b\n]*\n", child.stderr)


def test_a_broken_pipe_leaves_standard_output_alone():
    child = run_child("""
        import io, sys, threading, runnext
        class Broken(io.StringIO):
            def write(self, text):
                raise BrokenPipeError
        sys.stderr = Broken()
        runnext.Executor().gather([1], progress=True).result()
        for thread in threading.enumerate():
            if thread.name == "runnext-progress":
                thread.join()
        print("still here")
    """)
    assert (child.returncode, child.stdout) == (0, "still here\n")


def test_a_group_with_a_bar_fails_and_is_awaited_like_any_other(ex, screen):
    import trio

    async def main():
        async with ex.group(progress=True) as group:
            group.submit(fail, KeyError())

    screen.attach()
    with pytest.raises(ExceptionGroup):
        trio.run(main)
    until(lambda: " 1/1 " in screen())


def test_a_result_comes_though_the_terminal_is_stuck(ex, monkeypatch):
    release = threading.Event()

    class Stuck(io.StringIO):
        def write(self, text):
            return release.wait(PATIENCE)

    monkeypatch.setattr(sys, "stderr", Stuck())
    assert ex.gather([ex.submit(int)], progress=True).result(PATIENCE / 2) == [0]
    release.set()


def test_progress_is_a_flag_or_a_title(ex):
    with pytest.raises(TypeError, match="True, False or a title"):
        ex.group(progress=[1])


def test_an_unfinished_bar_lets_the_process_end():
    child = run_child(
        "import runnext; runnext.Executor().gather([runnext.Future()], progress=True)"
    )
    assert (child.returncode, " 0/1 " in child.stderr) == (0, True)


def test_a_bar_leaves_the_process_as_it_was():
    child = run_child("""
        import multiprocessing, threading, runnext
        with runnext.Executor() as ex:
            ex.gather([ex.submit(int)], progress=True).result()
        multiprocessing.set_start_method("spawn")
        assert not [x for x in threading.enumerate() if x.daemon and "runnext" not in x.name]
    """)
    assert child.returncode == 0, child.stderr


def test_schedtrace_shows_the_queues_until_shutdown(monkeypatch, capfd):
    monkeypatch.setenv("RUNNEXT_SCHEDTRACE", " 1 ")
    expected = (
        r"SCHED \d+ms: executor=pool workers=2 idleworkers=0 threads=2 idlethreads=0 "
        r"suspended=0 blocked=1 done=0 runqueue=3 \[0 0\]\n"
    )
    with runnext.Executor(2, "pool") as ex, workers_held(ex):
        ex.gather([ex.submit(int) for _ in range(3)])
        until(lambda: re.search(expected, capfd.readouterr().err))
    until(lambda: all(x.name != "pool_schedtrace" for x in threading.enumerate()))


@pytest.mark.parametrize(("value", "error"), [("0", ""), ("1s", "SCHEDTRACE must be a whole")])
def test_schedtrace_off_and_misspelt(value, error):
    source = "import runnext; runnext.Executor().submit(int).result()"
    child = run_child(source, env={**os.environ, "RUNNEXT_SCHEDTRACE": value})
    assert error in child.stderr if error else not child.stderr


def test_the_repr_of_a_trace(ex):
    trace = ex.trace()
    assert repr(trace) == "<Trace, not begun>"
    with trace:
        assert repr(trace) == "<Trace, recording, 0 events>"
        ex.submit(abs, -1).result()
    assert re.fullmatch(r"<Trace, ended, [1-9] events>", repr(trace))


def test_reprs_say_the_state_and_do_not_wait():
    with runnext.Executor(1, "pool") as ex:
        with ex.group() as group, workers_held(ex):
            queued = group.options(name="load").submit(np.ones, 3)
            tensor = ex.tensor(queued)
            load = "1 running, 1 queued, 1 waiting"
            assert repr(ex) == f"<Executor 'pool', max_workers=1, {load}>"
            assert re.fullmatch("<Future 'load' at 0x.* state=pending>", repr(queued))
            assert repr(tensor).endswith("on cpu, pending>")
            assert repr(group) == "<Group, 2 unfinished>"
        assert (
            repr(ex.options(name="a", after=[queued])) == "<Submitter to 'pool', name='a', after 1>"
        )
    assert repr(ex) == "<Executor 'pool', max_workers=1, shut down>"
    assert repr(group) == "<Group, 0 unfinished, ended>"
