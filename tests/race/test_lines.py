"""Switches inside a task, the report of them, and tokens that depend on the source."""

import functools
import logging
import os
import queue
import random
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import runnext
from race.threaded import in_threads
from runnext.race.simulation import schedule
from runnext.race.tokens import parse


def failure(program, **options):
    with pytest.raises(runnext.RaceError) as caught:
        runnext.explore(program, **options)
    return caught.value


def lost_update(ex):
    counts = {"n": 0}

    def bump():
        counts["n"] += 1

    ex.gather([ex.options(name=name).submit(bump) for name in ("left", "right")]).result()
    assert counts["n"] == 2


def test_the_report_shows_the_lines_side_by_side_and_marks_the_two_that_decide():
    lines = str(failure(lost_update)).splitlines()
    heading = next(line for line in lines if "'left'   " in line)
    source = f'{lost_update.__code__.co_firstlineno + 4}  counts["n"] += 1'
    rows = [(line.index(source), ">" in line) for line in lines if f" {source}" in line]
    left, right = heading.index("'left'"), heading.index("'right'")
    assert rows == [(left, False), (right, True), (left, True)]
    assert f"  first: test_lines.py:{source}" in lines


def drawn_in_either_order(ex):
    numbers = [1, 2]

    def draw():
        a_name_that_makes_this_line_far_too_long_for_half_of_the_report = numbers.pop()
        return a_name_that_makes_this_line_far_too_long_for_half_of_the_report

    return ex.gather([ex.options(name=name).submit(draw) for name in ("left", "right")]).result()


def test_lines_too_long_for_their_columns_are_listed_whole():
    lines = str(failure(drawn_in_either_order)).splitlines()
    marked = [line.split() for line in lines if line.startswith("  >")]
    assert [(words[1], words[-1]) for words in marked] == [
        ("'right'", "numbers.pop()"),
        ("'left'", "numbers.pop()"),
    ]


def test_a_lock_is_suggested_only_if_the_two_tasks_overlap():
    def counted(ex):
        counts = {"n": 0}

        def bump():
            counts["n"] += 1

        ex.gather([ex.submit(bump), ex.submit(bump)]).result()
        return counts["n"]

    assert "Fix: hold one lock" in str(failure(counted))
    assert "Fix: give each its own copy" in str(failure(drawn_in_either_order))


@pytest.mark.parametrize("switch", ["sync", "tasks"])
def test_a_coarser_switch_misses_it_and_says_so(switch, caplog):
    with caplog.at_level(logging.INFO, "runnext"):
        runnext.explore(lost_update, switch=switch, runs=20)
    assert f"lost_update passed. With switch={switch!r}" in caplog.text


def test_a_switch_keeps_what_another_thread_stores_in_a_shared_variable():
    def program(ex):
        first = second = 0

        def one():
            nonlocal first
            first += 1

        def other():
            nonlocal second
            second += first * 0 + 1

        in_threads(one, other)
        return first, second

    assert runnext.explore(program, runs=30) == (1, 1)


def test_watching_a_line_keeps_nothing_alive():
    def program(ex):
        arrays = [np.zeros(1)]
        reference = weakref.ref(arrays[0])
        arrays.append(None)
        del arrays
        return reference() is None

    assert runnext.explore(program, runs=2)


def test_schedules_go_where_two_threads_share_an_object():
    def program(ex):
        shared = SimpleNamespace(n=0)

        def add(counter):
            counter.n += 1

        def work():
            for turn in range(12):
                add(shared if turn == 7 else SimpleNamespace(n=0))

        in_threads(work, work)
        assert shared.n == 2

    assert isinstance(failure(program, runs=8).__cause__, AssertionError)


def test_a_library_is_one_step_unless_it_is_included(caplog):
    def program(ex):
        generator = random.Random(1)
        generator.gauss()  # which leaves one number for the next call
        draws = [ex.submit(lambda: generator.gauss()) for _ in range(2)]
        assert draws[0].result() != draws[1].result()

    with caplog.at_level(logging.INFO, "runnext"):
        runnext.explore(program, runs=20, include=["fractions"])
    assert "Tasks shared objects of random" in caplog.text
    assert "No Python code of fractions ran" in caplog.text
    error = failure(program, include=["random"])
    with pytest.raises(runnext.RaceError, match=r"random\.py"):
        runnext.replay(program, error.token)


def test_an_import_takes_no_steps(tmp_path, monkeypatch):
    (tmp_path / "imported_in_a_run.py").write_text("table = {}\nfor n in 'ab':\n    table[n] = 1")
    monkeypatch.syspath_prepend(tmp_path)
    assert runnext.explore(lambda ex: len(__import__("imported_in_a_run").table), runs=3) == 2


def test_a_cache_that_the_first_run_fills_is_filled_again_for_a_replay():
    @functools.cache
    def settings():
        return dict(os.environ)

    def program(ex):
        settings()
        counts = [0]
        ex.submit(counts.append, 1)
        assert len(counts) == 1

    error = failure(program)
    settings.cache_clear()
    with pytest.raises(runnext.RaceError) as replayed:
        runnext.replay(program, error.token)
    assert "AssertionError" in str(error)
    assert str(replayed.value) == str(error)


def spin(state):
    while not state.is_set:
        pass


def count_spins(state):
    spins = 0
    while not state.is_set:
        spins += 1


def nap(state):
    while not state.is_set:
        time.sleep(0.01)


@pytest.mark.parametrize("switch", ["lines", "sync"])
@pytest.mark.parametrize("wait", [spin, count_spins, nap])
def test_a_spin_loop_ends(wait, switch):
    def program(ex):
        state = SimpleNamespace(is_set=False)

        def tell():
            threading.Event().wait(0.002)
            state.is_set = True

        in_threads(lambda: wait(state), lambda: wait(state), tell)

    assert runnext.explore(program, runs=10, switch=switch) is None


@pytest.mark.parametrize("wait", [spin, nap])
def test_a_spin_loop_that_nobody_ends_is_reported(wait, monkeypatch):
    monkeypatch.setattr(schedule, "_MAX_IDLE_TURNS", 50)
    text = str(failure(lambda ex: ex.submit(wait, SimpleNamespace(is_set=False)).result()))
    assert text.startswith("a loop waits without end")
    assert f"{wait.__name__!r} (submitted at" in text


def test_a_long_loop_takes_few_steps_and_a_pass_says_so(monkeypatch, caplog):
    def program(ex):
        box = queue.Queue()
        for number in range(1000):
            box.put(number)

    monkeypatch.setattr(schedule, "MAX_STEPS", 200)
    with caplog.at_level(logging.INFO, "runnext"):
        runnext.explore(program, runs=1)
    assert f"{__file__}:{program.__code__.co_firstlineno + 3}" in caplog.text


def compiled(increment):
    names = {}
    source = f"""
def program(ex):
    counts = [0]
    def bump():
        counts[0] += {increment}
    ex.gather([ex.submit(bump), ex.submit(bump)]).result()
    assert counts[0] >= 2
"""
    exec(source, names)
    return names["program"]


def test_a_token_says_when_the_source_or_python_has_changed():
    token = failure(compiled(1)).token
    assert token.startswith("rn2-")
    with pytest.raises(runnext.RaceError) as same:
        runnext.replay(compiled(1), token)
    assert "changed" not in str(same.value)
    with pytest.warns(RuntimeWarning, match="The code that ran has changed"):
        runnext.replay(compiled(2), token)
    with pytest.raises(runnext.RaceError, match=r"made on Python 3\.99"):
        runnext.replay(compiled(1), str(parse(token)._replace(python=99)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"switch": "opcodes"}, "switch must be 'lines', 'sync' or 'tasks'"),
        ({"include": "random"}, "a list of module names"),
        ({"include": [random]}, "the names of modules"),
        ({"include": ["scikit-learn"]}, "as they are imported"),
        ({"include": ["threading"]}, "cannot be included"),
        ({"include": ["random"], "switch": "tasks"}, "no effect"),
    ],
)
def test_a_bad_switch_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        runnext.explore(lost_update, **options)
