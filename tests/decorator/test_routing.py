"""Which executor and device a call uses, and a process that forks."""

import numpy as np
import pytest

import runnext
from support import run_script
from wrapped import N, assert_alike, check, ramp

pytestmark = [pytest.mark.filterwarnings("always::RuntimeWarning"), pytest.mark.not_in_race_mode]


def heavy(x):
    return np.exp(x) * np.sin(x) + np.log(x)


def test_explain_keeps_names_as_text(ex):
    f = runnext.parallel(lambda x: x + 1, executor=ex)
    f.__wrapped__.__qualname__ = "a\x1b[2J\nb"
    f(ramp())
    assert all(line.isprintable() for line in f.explain().splitlines())
    assert "\\x1b[2J\\nb" in f.explain()


@pytest.fixture
def with_device():
    with runnext.Executor(2, devices=[runnext.SimulatedDevice(latency=1e-4)]) as ex:
        yield ex


def test_a_device_may_be_named_loosely(with_device):
    x, w = ramp(500, 400), ramp(400, 8)
    check(with_device, lambda x, w: np.tanh(x @ w).sum(0), x, w, device=" SIM:0")


@pytest.mark.parametrize("size", [1, N])
def test_a_missing_device_raises_at_the_call(ex, size):
    f = runnext.parallel(heavy, executor=ex, device="sim:7")
    with pytest.raises(runnext.DeviceError, match="sim:7"):
        f(ramp(size))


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


def test_a_script_ends_and_a_forked_child_carries_on(tmp_path):
    child = run_script(
        tmp_path,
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
        """,
    )
    assert (child.stdout.split(), child.stderr) == (["1000000.0"] * 2, "")
