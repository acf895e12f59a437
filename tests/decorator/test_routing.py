"""Which calls get tensors, where they run, and what `explain` says of it."""

import itertools

import numpy as np
import pytest

import runnext
from runnext.decorator import routing
from support import run_child
from wrapped import N, assert_alike, check, counts, ramp

pytestmark = [pytest.mark.filterwarnings("always::RuntimeWarning"), pytest.mark.not_in_race_mode]


def gets_tensors(f, *args):
    f(*args)
    return "straight to NumPy" not in f.explain().splitlines()[0]


def heavy(x):
    return np.exp(x) * np.sin(x) + np.log(x)


def by_rows(x):
    for row in x:
        row /= row.sum()


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    """Every call takes a millisecond."""
    monkeypatch.setattr(routing, "perf_counter", itertools.count(0, 0.001).__next__)


def test_small_inputs_go_straight_to_numpy(ex):
    f = runnext.parallel(heavy, executor=ex, min_size=1e5)
    assert f.explain() == "heavy: has not been called"
    assert [gets_tensors(f, ramp(size)) for size in (99_999, 100_000, 10)] == [False, True, False]
    assert "100,000 numbers" in f.explain()
    assert_alike(f([1.0, 2]), heavy([1.0, 2]))


def test_a_function_that_gains_keeps_its_tensors(ex):
    f = runnext.parallel(heavy, executor=ex)
    assert all(gets_tensors(f, ramp(10 * N)) for _ in range(3))


@pytest.mark.parametrize("device", [None, "sim:0"])
def test_a_loop_over_rows_goes_straight_to_numpy_from_its_second_call(device):
    with runnext.Executor(2, devices=[runnext.SimulatedDevice()]) as ex:
        f = check(ex, by_rows, ramp(200, 1000), **({"device": device} if device else {}))
        assert "Later calls go straight to NumPy, since its time goes on small ops" in f.explain()
        assert not gets_tensors(f, ramp(2000, 1000))


def test_a_known_loop_gets_plain_arrays_from_an_outer_function(ex):
    inner = runnext.parallel(by_rows, executor=ex)
    inner(ramp(200, 1000))
    outer = check(ex, lambda x: (inner(x), heavy(x)), ramp(200, 1000))
    assert counts(outer)["folded"] == 0 < counts(outer)["fused"]


def test_too_little_work_is_tried_again_on_a_larger_input(ex):
    f = runnext.parallel(lambda x: np.sin(x) + 1, executor=ex)
    sizes = [N, N, 2 * N, 20 * N, 20 * N, N]
    assert [gets_tensors(f, ramp(n)) for n in sizes] == [True, False, False, True, True, False]


def test_a_call_that_takes_far_longer_reopens_the_question(ex, monkeypatch):
    f = runnext.parallel(lambda x, is_wanted: is_wanted and heavy(x), executor=ex)
    assert [gets_tensors(f, ramp(10 * N), False) for _ in range(3)] == [True, False, False]
    monkeypatch.setattr(routing, "perf_counter", itertools.count().__next__)
    assert [gets_tensors(f, ramp(10 * N), True) for _ in range(3)] == [False, True, True]


def test_explain_goes_line_by_line(ex):
    def fn(x, weights):
        scaled = weights * 2
        y = np.exp(x) * scaled[0] + x * x
        if y.max() > 0:
            y = np.sort(y + 1)
        return y * 2

    f = runnext.parallel(fn, executor=ex)
    f(ramp(20 * N), ramp(3))
    at = [f"  {__file__}:{fn.__code__.co_firstlineno + n}:" for n in range(6)]
    assert f.explain().splitlines() == [
        f"{fn.__qualname__}: 7 fused in 3 passes, 1 folded, 1 left to NumPy",
        f"{at[1]} folded multiply",
        f"{at[2]} fused exp, multiply (x2), add",
        f"{at[3]} fused max; waited for a scalar",
        f"{at[4]} fused add; NumPy ran sort; waited for a value",
        f"{at[5]} fused multiply",
        "  on return: waited for the rest",
    ]


def test_explain_keeps_names_as_text(ex):
    f = runnext.parallel(eval(compile("lambda x: x + 1", "a\x1b[2J\nb", "eval")), executor=ex)
    f.__wrapped__.__qualname__ = "\x1b]0;title"
    f(ramp())
    assert all(line.isprintable() for line in f.explain().splitlines())
    assert "\\x1b[2J\\nb" in f.explain()


@pytest.fixture
def with_device():
    with runnext.Executor(2, devices=[runnext.SimulatedDevice(latency=1e-4)]) as ex:
        yield ex


def test_with_a_device_the_ops_run_there(with_device):
    f = check(
        with_device,
        lambda x, w: np.tanh(x @ w).sum(0),
        ramp(500, 400),
        ramp(400, 8),
        device=" SIM:0",
    )
    assert counts(f)["launched"] == 3
    assert not with_device.stats().cpu_fallbacks
    assert gets_tensors(f, ramp(500, 400), ramp(400, 8))


def test_an_unknown_device_is_named(ex):
    with pytest.raises((ValueError, runnext.DeviceError), match="sim:7"):
        runnext.parallel(heavy, executor=ex, device="sim:7")(ramp())


def test_a_failure_on_the_device_is_raised_though_nobody_reads_its_value():
    def fn(x):
        x[:, None] * x[:1000]

    with runnext.Executor(2, devices=[runnext.SimulatedDevice(memory=16 << 20)]) as ex:
        with pytest.raises(MemoryError):
            runnext.parallel(fn, executor=ex, device="sim:0")(ramp())
        check(ex, heavy, ramp(), device="sim:0")


def test_placement_by_cost_is_left_to_the_executor():
    with runnext.Executor(2, devices=[runnext.SimulatedDevice()], placement="cost") as ex:
        assert counts(check(ex, heavy, ramp()))["launched"] == 5
        assert counts(check(ex, heavy, ramp(), device="cpu"))["fused"] == 5


@pytest.fixture
def no_default():
    runnext.set_default_executor(None)
    yield
    runnext.default_executor().shutdown()


def test_the_default_executor_is_shared_and_replaced_once_shut_down(no_default):
    first = runnext.default_executor()
    assert runnext.default_executor() is first
    first.shutdown()
    assert runnext.default_executor().submit(int).result() == 0
    with pytest.raises(TypeError, match="Executor or None"):
        runnext.set_default_executor(2)


def test_parallel_uses_the_default_executor_of_the_moment(no_default, with_device):
    f = runnext.parallel(heavy, device="sim:0")
    runnext.set_default_executor(with_device)
    assert_alike(f(ramp()), heavy(ramp()))


@pytest.mark.parametrize("device", [None, "sim:0"])
def test_under_explore_the_default_executor_is_the_explored_one(no_default, device):
    outside, f = runnext.default_executor(), runnext.parallel(heavy, device=device, min_size=0)

    def program(ex):
        assert runnext.default_executor() is ex
        x = ramp(10)
        return ex.gather([ex.submit(f, x), ex.submit(f, x)]).result()

    found = runnext.explore(program, runs=10, devices=[runnext.SimulatedDevice()])
    assert_alike(list(found), [heavy(ramp(10))] * 2)
    assert runnext.default_executor() is outside


def test_explore_finds_a_race_between_two_wrapped_calls():
    f = runnext.parallel(lambda x: np.add(x, 1, out=x)[0], min_size=0)

    def program(ex):
        x = ramp(10)
        ex.gather([ex.submit(f, x), ex.submit(f, x)]).result()

    with pytest.raises(runnext.RaceError):
        runnext.explore(program, runs=10)


def test_a_script_ends_and_a_forked_child_carries_on():
    child = run_child(
        """
        import os, warnings
        import numpy as np, runnext

        warnings.simplefilter("ignore", DeprecationWarning)
        f = runnext.parallel(lambda x: np.exp(x).sum())
        print(f(np.zeros(10**6)), flush=True)
        if pid := os.fork():
            os.waitpid(pid, 0)
        else:
            print(f(np.zeros(10**6)))
        """
    )
    assert (child.stdout.split(), child.stderr) == (["1000000.0"] * 2, "")
