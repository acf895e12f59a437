"""`explore` and `replay`: outcomes, reports, tokens and their misuse."""

import gc
import itertools
import os
import pickle
import random
import select
import socket
import threading
import time

import numpy as np
import pytest

import runnext
from runnext.race.simulation import schedule
from runnext.race.strategies import ScheduleSpec, Strategy
from runnext.race.tokens import Token, parse
from support import PATIENCE, fail, run_child, until


def failure(program, **options):
    with pytest.raises(runnext.RaceError) as caught:
        runnext.explore(program, **options)
    return caught.value


def pipeline(ex, fixed=False):
    """Twenty tasks. The last reads what the first stores, behind a chain that hides the gap."""
    table = {}
    stored = ex.options(name="store").submit(table.__setitem__, "key", 5)
    link = ex.submit(int, 1)
    for _ in range(17):
        link = ex.submit(abs, link)
    fetch = ex.options(name="fetch", after=[link, stored] if fixed else [link])
    return fetch.submit(table.__getitem__, "key").result()


def test_one_missing_dependency_among_twenty_tasks_becomes_a_token_and_two_names():
    error = failure(pipeline)
    first_line = pipeline.__code__.co_firstlineno
    assert f"when 'fetch' (submitted at {__file__}:{first_line + 8})" in str(error)
    assert f"before 'store' (submitted at {__file__}:{first_line + 3})" in str(error)
    assert isinstance(error.__cause__, KeyError)
    assert len(parse(error.token).spec.numbers) == 1
    assert len(error.token) <= 48
    assert runnext.explore(lambda ex: pipeline(ex, fixed=True), runs=300) == 5


def test_a_replay_is_one_run_with_the_same_report():
    calls = []

    def counted(ex):
        calls.append(1)
        return pipeline(ex)

    error = failure(counted)
    calls.clear()
    with pytest.raises(runnext.RaceError) as again:
        runnext.replay(counted, f"  {error.token.upper()}\n")
    assert (str(again.value), again.value.token, calls) == (str(error), error.token, [1])


def test_a_token_passes_once_the_program_is_repaired():
    fixed = False

    def program(ex):
        return pipeline(ex, fixed)

    token = failure(program).token
    fixed = True
    assert runnext.replay(program, token) == 5


# These stand for tokens that users have kept: they must go on replaying in every release.
KEPT_TOKENS = {"pipeline": "rn1-aaaabkhwggjzahjgfcfppiucb5nb7ta"}


@pytest.mark.parametrize(
    "environment",
    [{"PYTHONHASHSEED": "1", "RUNNEXT_WORKERS": "1"}, {"PYTHONHASHSEED": "2", "RUNNEXT_RACE": "7"}],
)
def test_a_token_means_the_same_in_another_process(environment):
    child = run_child(
        f"""
        import runpy, sys, runnext
        sys.path.insert(0, {os.path.dirname(os.path.dirname(__file__))!r})
        pipeline = runpy.run_path({__file__!r})["pipeline"]
        explore = lambda p: runnext.explore(p, switch="tasks")
        for call in (explore, lambda p: runnext.replay(p, {KEPT_TOKENS["pipeline"]!r})):
            try:
                call(pipeline)
            except runnext.RaceError as error:
                print(error)
        """,
        env={**os.environ, **environment},
    )
    error = failure(pipeline, switch="tasks")
    replayed = str(error).replace(error.token, KEPT_TOKENS["pipeline"])
    assert child.stdout == f"{error}\n{replayed}\n", child.stderr


@pytest.mark.parametrize("kind", Strategy)
def test_every_change_to_a_token_is_noticed(kind):
    numbers = {Strategy.HOLDS: (2**32 - 1, 0), Strategy.NEWEST_FIRST: (), Strategy.PCT: (9, 40, 3)}
    token = Token(ScheduleSpec(kind, numbers.get(kind, (2**100,))), True, 3, 1234, 99, 5, 300)
    text = str(token)
    assert parse(text) == token
    damaged = [text[:end] for end in range(len(text))] + [text + "a", text + "é"]
    for place, other in itertools.product(range(len(text)), "ab7"):
        damaged.append(text[:place] + other + text[place + 1 :])
    for each in set(damaged) - {text}:
        with pytest.raises(ValueError, match="damaged"):
            runnext.replay(pipeline, each)


def test_another_programs_token_is_refused():
    with pytest.raises(ValueError, match="another program"):
        runnext.replay(lambda ex: ex.submit(int).result(), failure(pipeline).token)


def test_the_token_remembers_the_number_of_workers():
    def three_at_once(ex):
        assert len(ex.stats().workers) != 3

    with pytest.raises(runnext.RaceError, match="AssertionError"):
        runnext.replay(three_at_once, failure(three_at_once, max_workers=3).token)


def test_a_result_that_differs_names_the_two_tasks():
    def program(ex):
        order = []
        with ex.group() as group:
            for name in ("a", "b\x1b[2J"):
                group.options(name=name).submit(order.append, name)
        return order

    error = failure(program)
    assert "the result differs" in str(error)
    assert "when 'b\\x1b[2J'" in str(error)
    assert "before 'a'" in str(error)
    assert "\x1b" not in str(error)
    with pytest.raises(runnext.RaceError, match="the result differs"):
        runnext.replay(program, error.token)
    assert pickle.loads(pickle.dumps(error)).token == error.token


class Plain:
    def __init__(self, value):
        self.value = value


def test_equal_results_are_not_told_apart():
    def program(ex):
        table, padded = {}, np.empty(2, np.dtype("i1,f8", align=True))
        with ex.group() as group:
            for key in range(3):
                group.submit(table.__setitem__, key, key)
        padded[...] = 1
        cycle = [Plain(set(table)), object(), threading.Lock(), ex, lambda: 0]
        cycle.append(cycle)
        return table, np.array([np.nan, 0.0]), padded, ex.tensor([1]) + 1, ex.submit(int), cycle

    assert runnext.explore(program, runs=30)[0] == {0: 0, 1: 1, 2: 2}


@pytest.mark.parametrize(
    "wrap", [np.array, Plain, lambda x: {"k": (x,)}, str, np.ma.array, float, bytearray]
)
def test_a_difference_is_found_inside_any_result(wrap):
    def program(ex):
        order = []
        with ex.group() as group:
            group.submit(order.append, 1)
            group.submit(order.append, 2)
        return wrap(order[0])

    assert "the result differs" in str(failure(program))


def test_an_error_that_nobody_reads_fails_the_run_and_is_not_logged(caplog):
    error = failure(lambda ex: ex.submit(fail, KeyError(1)) and None)
    assert "nobody read" in str(error)
    assert not caplog.records


def test_a_program_that_varies_by_itself_is_told_so():
    rng, calls = random.Random(0), itertools.count()
    programs = [
        lambda ex: rng.random(),
        lambda ex: [ex.submit(int) for _ in range(next(calls))] and None,
        lambda ex: next(calls) % 7 == 0,
        lambda ex: 1 / (next(calls) % 7) and None,
    ]
    for program in programs:
        assert "nondeterministic by itself" in str(failure(program))


@pytest.mark.parametrize("who", ["a task", "the program", "a callback"])
def test_a_block_outside_the_scheduler_is_reported(who):
    reader, writer = socket.socketpair()

    def block(*future):
        select.select([reader], [], [], PATIENCE)

    def program(ex):
        if who == "the program":
            block()
        future = ex.submit(block if who == "a task" else int)
        future.add_done_callback(block)

    with reader, writer:
        error = failure(program, timeout=0.2)
        writer.send(b"x")
    line = block.__code__.co_firstlineno + 1
    assert f"blocked outside the scheduler at {__file__}:{line}" in str(error)


def test_a_stuck_task_does_not_keep_the_process_alive():
    child = run_child("""
        import os, runnext
        try:
            runnext.explore(lambda ex: ex.submit(os.read, os.pipe()[0], 1).result(), timeout=0.2)
        except runnext.RaceError as error:
            print("blocked outside" in str(error))
    """)
    assert (child.returncode, child.stdout, child.stderr) == (0, "True\n", "")


def test_a_deadlock_names_who_waits_and_leaves_no_thread():
    def program(ex):
        never = runnext.Future()
        ex.options(name="reader").submit(abs, never)
        ex.options(name="waiter").submit(lambda: never.result()).result()

    before = set(threading.enumerate())
    text = str(failure(program, timeout=0.05))
    assert all(part in text for part in ("deadlock", "'waiter'", "'reader'", "for its inputs"))
    until(lambda: set(threading.enumerate()) <= before)


def test_a_program_without_end_is_stopped(monkeypatch):
    def program(ex):
        while True:
            ex.submit(int).result()

    monkeypatch.setattr(schedule, "MAX_STEPS", 200)
    assert "did not end within 200 steps" in str(failure(program))


def test_a_timeout_passes_only_when_nothing_else_can_happen_and_takes_no_time():
    def program(ex):
        assert ex.submit(time.sleep, 0.002).result(timeout=1e-6) is None
        with pytest.raises(TimeoutError):
            runnext.Future().result(timeout=10 * PATIENCE)

    runnext.explore(program, runs=10)


def test_a_thread_of_the_programs_own_may_finish_a_future():
    def program(ex):
        future = runnext.Future()
        dependant = ex.submit(abs, future)
        threading.Thread(target=future.set_result, args=(-3,)).start()
        return dependant.result()

    assert runnext.explore(program, runs=1) == 3


def test_an_async_program_runs_as_a_task():
    async def program(ex):
        return await ex.submit(abs, -2)

    assert runnext.explore(program, runs=5) == 2


def test_a_device_starts_each_run_afresh_and_keeps_a_planned_fault():
    device = runnext.SimulatedDevice()

    def program(ex):
        return float((ex.tensor([1.0, 2.0]).to(device) * 2).sum()), ex.stats().devices[
            "sim:0"
        ].sends

    assert runnext.explore(program, runs=20, devices=[device]) == (6.0, 1)
    broken = device = runnext.SimulatedDevice()
    broken.inject_fault(after=2)
    assert isinstance(failure(program, devices=[broken]).__cause__, runnext.DeviceError)


def test_placement_by_cost_measures_nothing(monkeypatch):
    def program(ex):
        return float((ex.tensor(np.ones((200, 200))) @ np.eye(200)[:, :100]).sum())

    monkeypatch.setattr("runnext.tensor.devices.calibration.measure", None)
    monkeypatch.setattr("runnext_devices.cpu.HOST._rates", None)
    assert runnext.explore(program, runs=5, devices=["sim:0"], placement="cost") == 20_000


def test_nothing_is_left_changed():
    before = dict(vars(runnext.Future)), dict(vars(runnext.Event))
    failure(pipeline)
    assert (dict(vars(runnext.Future)), dict(vars(runnext.Event))) == before
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"runs": 0}, ValueError),
        ({"runs": 1.5}, TypeError),
        ({"seed": "x"}, TypeError),
        ({"timeout": 0}, ValueError),
        ({"race": 1}, TypeError),
        ({"max_workers": 0}, ValueError),
        ({"no_such_option": 1}, TypeError),
        ({"devices": ["tpu:0"]}, runnext.DeviceError),
    ],
)
def test_misuse_is_no_finding(options, kind):
    with pytest.raises(kind) as caught:
        runnext.explore(pipeline, **options)
    assert not isinstance(caught.value, runnext.RaceError)


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Condition])
def test_a_task_may_submit_while_it_holds_a_lock(make):
    def program(ex):
        lock = make()

        def parent():
            with lock:
                ex.submit(int)

        ex.submit(parent)
        ex.submit(parent)

    assert runnext.explore(program, runs=30) is None


def test_two_callbacks_that_write_one_array_race():
    def program(ex):
        total = np.zeros(2)
        for _ in range(2):
            ex.submit(np.ones, 2).add_done_callback(lambda f: np.add(total, f.result(), total))

    assert "data race on total[0:2]" in str(failure(program))


def test_tasks_from_one_line_have_different_names_in_a_report():
    def program(ex):
        x = np.zeros(4)
        for value in (1, 2):
            ex.options(name="fill").submit(x.fill, value)

    with pytest.raises(runnext.RaceError) as caught:
        runnext.explore(program)
    names = [line.partition(" (")[0].strip() for line in str(caught.value).splitlines()[1:3]]
    assert names == ["'fill'", "'fill' #2"]
