"""What a failure says, and who hears of it."""

import contextlib
import dataclasses
import gc
import sys
import traceback

import numpy as np
import pytest

import runnext
from support import all_parked, fail, run_child, until


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def test_the_end_of_a_chain_shows_the_step_that_failed(ex):
    def step(value, number):
        return value if number != 3 else {}[value]

    future = 0
    for number in range(50):
        line = next_line()
        future = ex.options(name=f"step {number}").submit(step, future, number)
    depths = []
    for _ in range(3):
        with pytest.raises(KeyError) as caught:
            future.result()
        frames = traceback.extract_tb(caught.value.__traceback__)
        depths.append(len(frames))
        assert frames[-1].name == "step"
        assert caught.value.__notes__ == [f"raised by the task 'step 3', submitted at {line}"]
    assert len(set(depths)) == 1, "each read lengthened the traceback"


def test_map_names_the_caller_s_line(ex):
    line = next_line()
    results = ex.map(int, ["x"])
    with pytest.raises(ValueError, match="invalid literal") as caught:
        next(results)
    assert caught.value.__notes__ == [f"raised by the task 'int', submitted at {line}"]


def test_a_parent_that_passes_an_error_on_adds_no_note(ex):
    error = ex.submit(lambda: ex.submit(int, "x").result()).exception()
    (note,) = error.__notes__
    assert "'int'" in note


def test_a_name_stays_text(ex):
    (note,) = ex.options(name="a\n\x1b[2J%s").submit(int, "x").exception().__notes__
    assert note.isprintable()


def test_an_error_that_takes_no_note_still_arrives(ex):
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        pass

    assert type(ex.submit(fail, FrozenError()).exception()) is FrozenError


def finish(ex):
    ex.shutdown()
    gc.collect()


def test_an_unread_error_is_logged_once_however_many_share_it(ex, caplog, no_collector):
    for n in range(-5, 5):
        ex.submit(abs, ex.submit(sum, ex.submit(divmod, 1, n)))
    until(lambda: caplog.records)  # with no help from the collector
    finish(ex)
    (record,) = caplog.records
    assert record.getMessage() == "'divmod' failed, and nobody read its error"
    assert record.exc_info[0] is ZeroDivisionError


def test_an_unread_failure_of_an_op_is_logged(either, caplog, no_collector):
    with np.errstate(all="raise"):
        np.log(either.zeros(3)) + 1
    finish(either)
    assert [record.exc_info[0] for record in caplog.records] == [FloatingPointError]


@pytest.mark.parametrize("waits", [False, True])
def test_a_tensor_s_event_reads_its_error_only_when_asked(either, caplog, no_collector, waits):
    with np.errstate(all="raise"):
        event = np.log(either.zeros(3)).event
    if waits:
        with contextlib.suppress(FloatingPointError):
            event.wait()
    del event
    finish(either)
    assert len(caplog.records) == (not waits)


@pytest.mark.parametrize(("reads", "logged"), [(1, 3), (2, 0)])
def test_errors_behind_an_abandoned_map_are_logged_unless_it_raised_one(
    single, caplog, no_collector, reads, logged
):
    results = single.map(int, "1xyz")
    single.shutdown()
    with contextlib.suppress(ValueError):
        for _ in range(reads):
            next(results)
    results.close()
    finish(single)
    assert len(caplog.records) == logged


def read_by_result(ex, future):
    try:
        future.result()
    except ValueError:
        del future  # this frame is in the traceback


@pytest.mark.parametrize(
    "read",
    [
        lambda ex, future: future.exception(),
        read_by_result,
        lambda ex, future: ex.gather([future]).exception(),
        lambda ex, future: future.add_done_callback(runnext.Future.exception),
    ],
)
def test_an_error_that_was_read_is_not_logged(ex, caplog, no_collector, read):
    read(ex, ex.submit(int, "x"))
    finish(ex)
    assert not caplog.records


def test_an_error_still_held_at_exit_is_logged_once():
    child = run_child("""
        import runnext
        kept = runnext.Executor(1).submit(int, "x")
    """)
    assert child.returncode == 0
    assert child.stderr.count("nobody read its error") == 1
    assert "ValueError" in child.stderr


@pytest.mark.parametrize("kind", [KeyError, SystemExit, KeyboardInterrupt])
def test_a_failing_callback_is_logged_and_costs_no_worker(single, caplog, kind):
    gate, called = runnext.Future(), []
    future = single.submit(abs, gate)
    future.add_done_callback(lambda _: fail(kind()))
    future.add_done_callback(called.append)
    gate.set_result(-1)
    until(lambda: called and all_parked(single))
    assert kind in [record.exc_info[0] for record in caplog.records]
    assert single.submit(abs, -7).result() == 7
    assert single.stats().peak_threads == 1
