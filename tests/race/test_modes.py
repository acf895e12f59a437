"""`Executor(race=)` and `Executor(shuffle=)`."""

import os
import sys
import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import runnext
from runnext.core.settings import Internals
from runnext.race.modes import Mode, choose_mode
from runnext.race.simulation import run as race_run
from support import PATIENCE, executor, run_child


def order_of_events(ex):
    order = []

    async def leaf(name):
        order.append(name)
        await ex.submit(order.append, f"{name} inner")

    def branch(name):
        with ex.group() as group:
            for side in "lr":
                group.submit(leaf, name + side)
        order.append(name)

    total = (ex.tensor([1, 2], device="sim:0") + 1).sum()
    total.event.add_done_callback(lambda event: order.append("device"))
    for name in "ab":
        ex.submit(branch, name)
        order.append(f"submitted {name}")
    return order


def raced(seed):
    with runnext.Executor(race=seed, devices=["sim:0"]) as ex:
        order = order_of_events(ex)
    return order


def test_a_seed_fixes_the_run_and_seeds_differ():
    orders = [raced(seed) for seed in range(20)]
    assert orders == [raced(seed) for seed in range(20)]
    assert len({tuple(order) for order in orders}) >= 15
    assert {len(order) for order in orders} == {13}


def test_the_environment_gives_the_same_run_in_another_process():
    child = run_child(
        f"""
        import runpy, sys
        sys.path.insert(0, {os.path.dirname(os.path.dirname(__file__))!r})
        print(runpy.run_path({__file__!r})["raced"](None))
        """,
        env={**os.environ, "RUNNEXT_RACE": " 5 ", "RUNNEXT_WORKERS": "1", "PYTHONHASHSEED": "3"},
    )
    assert child.stdout == f"{raced(5)}\n", child.stderr


def overlapping_writes(ex):
    x = np.zeros((4, 6))
    ex.options(name="left").submit(np.copyto, runnext.writes(x[:, :4]), 1)
    ex.submit(np.sum, runnext.reads(x[:, :2]))
    ex.options(name="right").submit(lambda: np.copyto(x[1:, 3:5], 2))
    ex.submit(np.copyto, runnext.writes(x[:, 5:]), 3)


@pytest.mark.parametrize("seed", range(10))
def test_any_seed_reports_a_dropped_declaration_at_shutdown(seed):
    with pytest.raises(runnext.RaceError) as caught, runnext.Executor(race=seed) as ex:
        overlapping_writes(ex)
    text, line = str(caught.value), overlapping_writes.__code__.co_firstlineno
    assert "data race on x[1:4, 3] (float64, shape (4, 6))" in text
    assert f"'left' (submitted at {__file__}:{line + 2}) writes it, as declared" in text
    assert f"'right' (submitted at {__file__}:{line + 4}) writes it, undeclared" in text
    assert "runnext.writes(x)" in text
    with pytest.raises(runnext.RaceError, match=r"data race on x\[1:4, 3\]"):
        runnext.replay(overlapping_writes, caught.value.token)


def test_tensors_and_their_device_outlive_the_executor():
    device = runnext.SimulatedDevice()
    with runnext.Executor(race=1, devices=[device]) as ex:
        tensor = ex.tensor([1, 2], device=device) * 2
    assert (tensor + 1).numpy().tolist() == [3, 5]
    with runnext.Executor(race=2, devices=[device]) as ex:
        assert (ex.tensor(tensor) + 2).numpy().tolist() == [4, 6]


def test_two_executors_share_one_schedule():
    x = np.zeros(1)
    first, second = runnext.Executor(race=1), runnext.Executor(race=1)
    first.submit(x.fill, 1)
    second.submit(x.fill, 2).result()
    with pytest.raises(runnext.RaceError, match="data race"), first, second:
        pass
    assert race_run.current_run() is None


def test_blas_has_one_thread():
    with runnext.Executor(race=0) as ex:
        libraries = ex.submit(threadpool_info).result()
    assert {x["num_threads"] for x in libraries if x["user_api"] == "blas"} <= {1}


def test_a_bad_option_leaves_the_thread_as_it_was():
    with pytest.raises(runnext.DeviceError):
        runnext.Executor(race=1, devices=["tpu:0"])
    assert race_run.current_run() is None


def test_the_submitter_may_block_outside_and_is_told(monkeypatch, caplog):
    monkeypatch.setattr(race_run, "DEFAULT_TIMEOUT", 0.2)
    event, ex = threading.Event(), runnext.Executor(race=1)
    ex.submit(abs, source := runnext.Future()).add_done_callback(lambda _: event.set())
    source.set_result(1)
    assert event.wait(PATIENCE)
    with pytest.raises(runnext.RaceError, match="the submitting code is blocked outside"):
        ex.shutdown()
    assert "blocked outside" in caplog.text


@pytest.mark.parametrize("stuck_on", ["a lock", "a future", "polling"])
def test_a_wait_that_cannot_end_raises(monkeypatch, stuck_on):
    monkeypatch.setattr(race_run, "DEFAULT_TIMEOUT", 0.2)
    release, ex = threading.Event(), runnext.Executor(race=1)
    wait = {
        "a lock": lambda: ex.submit(release.wait).result(),
        "a future": lambda: ex.submit(runnext.Future().result).result(),
        "polling": lambda: any(iter(runnext.Future().done, None)),
    }[stuck_on]
    with pytest.raises(runnext.RaceError, match="outside the scheduler"):
        wait()
    release.set()
    ex.shutdown()
    with runnext.Executor(2) as other:
        assert other.submit(abs, -1).result() == 1


def test_with_no_shutdown_tasks_run_at_exit_and_a_race_is_logged():
    child = run_child("""
        import numpy as np, runnext
        x, never = np.zeros(1), runnext.Future()
        ex = runnext.Executor(race=2)
        ex.submit(abs, never)
        for value in (1, 2):
            ex.submit(lambda value=value: print(x.fill(value)))
    """)
    assert (child.returncode, child.stdout) == (0, "None\nNone\n")
    assert "data race on x[0]" in child.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_in_no_schedule():
    child = run_child("""
        import os, warnings, runnext
        warnings.simplefilter("ignore")
        with runnext.Executor(race=1) as ex:
            ex.submit(int).result()
            if not (pid := os.fork()):
                os._exit(ex.submit(abs, -7).result())
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """)
    assert (child.stdout, child.stderr) == ("7\n", "")


def test_ctrl_c_ends_an_exploration():
    child = run_child("""
        import signal, threading, runnext
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def program(ex):
            ex.submit(signal.pthread_kill, threading.main_thread().ident, signal.SIGINT)
            while True:
                ex.submit(int).result()
        try:
            runnext.explore(program)
        except KeyboardInterrupt:
            print(runnext.explore(lambda ex: ex.submit(int).result(), runs=3))
    """)
    assert (child.returncode, child.stdout, child.stderr) == (0, "0\n", "")


def children_in_order(count, **options):
    order = []
    with executor(1, **options) as ex:
        ex.submit(lambda: [ex.submit(order.append, number) for number in range(count)])
    assert sorted(order) == list(range(count))
    return tuple(order)


def test_shuffling_flips_a_coin_for_the_slot():
    assert children_in_order(2) == (1, 0)
    assert {children_in_order(2, shuffle=seed) for seed in range(30)} == {(0, 1), (1, 0)}


def test_shuffling_mixes_what_overflows():
    def in_turn(**options):  # the first tasks overflow in one batch
        order = children_in_order(40, queue_capacity=32, **options)
        return [number for number in order if number < 8] == list(range(8))

    assert in_turn()
    assert sum(in_turn(shuffle=seed) for seed in range(10)) < 5


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        ({"race": 1, "shuffle": 1}, {}, "choose one"),
        ({}, {"RUNNEXT_RACE": "1", "RUNNEXT_SHUFFLE": "1"}, "choose one"),
        ({}, {"RUNNEXT_RACE": "yes"}, "RUNNEXT_RACE must be a whole number"),
        ({"shuffle": "1"}, {}, "shuffle must be a whole number"),
    ],
)
def test_a_bad_mode_is_refused(monkeypatch, options, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises((TypeError, ValueError), match=message):
        runnext.Executor(**options)


@pytest.mark.parametrize("off", ["0", " 0\n", "", "Off", "false"])
@pytest.mark.parametrize(("name", "other"), [("race", "shuffle"), ("shuffle", "race")])
def test_zero_in_the_environment_means_off(monkeypatch, name, other, off):
    monkeypatch.setenv(f"RUNNEXT_{name.upper()}", off)
    monkeypatch.delenv(f"RUNNEXT_{other.upper()}", raising=False)
    assert choose_mode(None, None, Internals()) == Mode()
    monkeypatch.setenv(f"RUNNEXT_{other.upper()}", "3")
    assert choose_mode(None, None, Internals()) == Mode(**{other: 3})


def test_zero_as_an_argument_is_a_seed():
    assert choose_mode(None, 0, Internals()) == Mode(race=0)
    assert choose_mode(0, None, Internals()) == Mode(shuffle=0)


def test_an_argument_beats_the_environment(monkeypatch):
    monkeypatch.setenv("RUNNEXT_RACE", "1")
    for options in ({"shuffle": 1}, {"race": False}):
        with runnext.Executor(**options):
            assert race_run.current_run() is None


def test_shuffling_adds_jitter_at_steals_wake_ups_and_device_completions(monkeypatch):
    places, stolen = set(), threading.Event()

    def note(platform):
        places.add(sys._getframe(1).f_code.co_name)

    monkeypatch.setattr("runnext.race.shuffle._JitteryPlatform.jitter", note)
    with runnext.Executor(2, shuffle=1, devices=["sim:0"]) as ex:
        ex.submit(lambda: ex.submit(stolen.set) and stolen.wait(PATIENCE)).result()
        ex.tensor([1], device="sim:0").event.wait()
    assert places >= {"steal", "release", "finish", "start"}
