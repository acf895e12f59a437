"""With `device=`, values stay there from region to region, and no other code can tell."""

import itertools
import math
import mmap
import sys
import traceback
import weakref
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest

import runnext
from interrupting import ignore_interrupts, is_interrupted_at
from native_rig import needs_engine
from runnext.regions.device_cache import DeviceCache
from wrapped import assert_alike, check, ramp

from . import sources

pytestmark = [pytest.mark.filterwarnings("always"), pytest.mark.not_in_race_mode, needs_engine]

GRID = ramp(60, 50)


@pytest.fixture
def device():
    return runnext.SimulatedDevice(latency=0, memory=200 * GRID.nbytes)


@pytest.fixture
def ex(device):
    with runnext.Executor(2, devices=[device]) as executor:
        yield executor


def transfers(ex, fn, *arrays, **options):
    """Sends and receives, of a call that does what plain NumPy does."""
    check(ex, fn, *arrays, device="sim:0", **options)
    stats = ex.stats().devices["sim:0"]
    return stats.sends, stats.receives


def periodic(u, steps=10):
    for _ in range(steps):
        around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
        u = u + 0.1 * (around - 4 * u)
    return u


def test_a_periodic_stencil_takes_one_send_and_a_launch_a_step(ex):
    assert transfers(ex, periodic, GRID) == (1, 1)
    stats = ex.stats().devices["sim:0"]
    assert (stats.bytes_sent, stats.bytes_received) == (GRID.nbytes, GRID.nbytes)
    assert stats.launches == 10


def test_what_the_function_drops_leaves_the_device(ex):
    assert transfers(ex, periodic, GRID, 300) == (1, 1)
    assert not ex.stats().devices["sim:0"].evictions


# What stays


def in_place(u):
    for _ in range(10):
        middle = u[1:-1, 1:-1]
        middle += 0.125 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle)
        u[0] = u[-2]


def read_and_then_written(u):
    for step in range(10):
        if step % 2:
            u += v  # noqa: F821
        else:
            v = u * 0.5 - 1  # noqa: F841


def every_third_column(u):
    for step in range(10):
        u[:, step % 3 :: 3] *= 2


def swapped(u):
    old = u * 1
    for _ in range(10):
        old, u = u, 2 * u - old + 1
    return u


def with_scalars(u, state=SimpleNamespace(dt=0.5, log=None), weights=GRID[0]):  # noqa: B008
    time, step = 0.0, 0
    while step < 10 and not time > 100:
        step += 1
        if state.log is not None:
            state.log(u)
        if step == 3:
            continue
        for part in range(min(step, u.shape[0])):
            weight = weights[part]
            u = u * state.dt + math.floor(time) * weight
        time += state.dt
    return u


def _step(u):
    return u + np.roll(u, 1) * 0.5


def with_a_helper(u):
    for _ in range(10):
        u = _step(u)
    return u


def in_an_attribute(u):
    state = SimpleNamespace(u=u)
    with np.errstate(all="ignore"):
        for _ in range(10):
            state.u += state.u * 0.5


@pytest.mark.parametrize(
    "fn",
    [in_place, every_third_column, swapped, with_scalars, with_a_helper, in_an_attribute],
)
def test_a_loop_takes_one_send_and_one_receive(ex, fn):
    assert transfers(ex, fn, GRID, min_size=100) == (1, 2 if fn is swapped else 1)


def test_an_array_that_was_sent_to_be_read_can_be_written(ex):
    assert transfers(ex, read_and_then_written, GRID) == (1, 2)


def test_a_test_of_convergence_brings_home_only_its_scalar(ex):
    def halve(u):
        while np.abs(u).max() > 1:
            u = u * 0.5
        return u

    assert transfers(ex, halve, GRID) == (1, 5)
    assert ex.stats().devices["sim:0"].bytes_received == GRID.nbytes + 4 * 8


def test_the_part_of_a_condition_that_python_passes_over_is_not_evaluated(ex):
    def fn(u, log=None):
        for step in range(10):
            u *= 2
            if log is not None and log(u):
                break
            if not (step < 99 or u[3, 4] > 0):
                break

    assert transfers(ex, fn, GRID) == (1, 1)


def test_a_deeply_nested_tuple_can_be_dropped(ex):
    def fn(u, chain):
        for step in range(2):
            u *= 2
            chain = chain, step
        return u

    chain = ()
    for _ in range(2 * sys.getrecursionlimit()):
        chain = (chain,)
    assert_alike(runnext.parallel(fn, executor=ex, device="sim:0")(GRID.copy(), chain), GRID * 4)


def overlapping_chunks(u):
    for row in range(0, 59, 3):
        u[row : row + 4] *= 2


def most_rows(u):
    u[:31] += 1


@pytest.mark.parametrize("fn", [overlapping_chunks, most_rows])
def test_parts_that_fit_the_device_run_though_their_array_does_not(fn):
    u = ramp(60, 500)
    device = runnext.SimulatedDevice(latency=0, memory=u.nbytes * 3 // 4)
    with runnext.Executor(2, devices=[device]) as ex:
        assert transfers(ex, fn, u, min_size=100)[0]
        assert ex.stats().devices["sim:0"].bytes_sent < 3 * u.nbytes


def test_aliases_share_one_copy(ex):
    def mix(a, b, c):
        for step in range(10):
            a += b * 0.5
            if step % 2:
                c -= 1

    def make():
        u = GRID.copy()
        return [u, u[::-1], u.T]

    assert transfers(ex, mix, make=make) == (1, 1)


# What comes home first


class _Spy:
    """Each of its hooks notes the array, and then changes it."""

    def __init__(self, u, seen):
        vars(self).update(u=u, seen=seen)

    def look(self, *_):
        self.seen.append(self.u.copy())
        self.u[0] += 1
        return 2

    def __bool__(self):
        return bool(self.look())

    def __iter__(self):
        return (self.look() for _ in range(2))

    __call__ = __index__ = __radd__ = __getitem__ = __setitem__ = __setattr__ = look
    __enter__ = __exit__ = look
    value = property(look)


LINES = [
    "spy()",
    "x = spy.value",
    "x = 1 + spy",
    "x = spy[0]",
    "spy[0] = 1",
    "spy.x = u * 2",
    "spy.u += 1",
    "x, y = spy",
    "v = u * 2; x, y = spy; u += v",
    "if spy: u += 1",
    "if step and not spy: u += 1",
    "while step < 3 and spy: u += 1; step += 1",
    "for _ in spy: u += 1",
    "for _ in range(spy): u += 1",
    "with spy: u += 1",
    "with spy: u += 1; 1 / 0",
    "try: u += 1; x = 1 / (step - step)\n        except ZeroDivisionError: spy()",
    "try: u += 1; continue\n        finally: spy()",
    "x = u[3, 4]; u += x",
    "if u[3, 4] > 30: break",
    "if not (step == 1 or spy.value > 5) or step and spy: u += 1",
    "x = u[:, (0, 2)]; seen.append(x)",
    "v = u * 2\n        if step >= 0: x = v[(0, 1), :]; seen.append(x)",
    "v = u * 2; x = v[3, 4]; u += x",
    "v = u * 2; x = lambda: v; v = v + 1; seen.append(x().copy())",
]


@pytest.mark.parametrize("line", LINES)
def test_other_code_sees_the_arrays_and_may_change_them(ex, line):
    source = f"""def f(u, spy, seen):
    for step in range(3):
        u *= 2
        if step < 0: break
        {line}
        if step < 0: break
        u += 1
"""
    namespace = {}
    exec(sources.register(source), namespace)
    results = []
    for fn in (namespace["f"], runnext.parallel(namespace["f"], executor=ex, device="sim:0")):
        u, seen = GRID.copy(), []
        fn(u, _Spy(u, seen), seen)
        results.append([u, seen])
    assert_alike(*results)
    assert ex.stats().devices["sim:0"].launches


def test_a_range_that_has_become_an_iterator_of_the_users(ex):
    def fn(u):
        for _ in counted(2):
            u *= 2

    f, counted, results = runnext.parallel(fn, executor=ex, device="sim:0"), range, []
    f(GRID.copy())
    for each in (f, fn):
        u, seen = GRID.copy(), []
        counted = lambda _: _Spy(u, seen)  # noqa: B023, E731
        each(u)
        results.append([u, seen])
    assert_alike(*results)


@pytest.mark.parametrize("make", [_Spy, lambda *_: np.ones(3)], ids=["object", "array"])
def test_a_finalizer_sees_the_arrays(ex, make):
    def fn(u):
        seen = []
        doomed = make(u, seen)
        weakref.finalize(doomed, _Spy(u, seen).look)
        for step in range(3):
            u *= 2
            if step == 1:
                doomed = None
        return seen

    transfers(ex, fn, GRID)


def test_a_write_to_one_map_of_a_file_shows_in_another(ex, tmp_path):
    def fn(a, b):
        for step in range(4):
            if step % 2:
                a += 1
            else:
                total = b * 2
        return total

    def make(numbers=itertools.count()):  # noqa: B008
        GRID.tofile(path := tmp_path / str(next(numbers)))
        return [np.asarray(np.memmap(path, float)) for _ in range(2)]

    transfers(ex, fn, make=make)


def test_work_whose_result_was_dropped_lets_go_of_its_input(ex):
    def fn(u):
        v = u * 2  # noqa: F841

    with mmap.mmap(-1, GRID.nbytes) as memory:  # which cannot close while an array is on it
        runnext.parallel(fn, executor=ex, device="sim:0")(np.frombuffer(memory))
    assert ex.stats().devices["sim:0"].sends == 1


def test_only_what_was_written_comes_home(ex):
    def fn(u):
        for _ in range(3):
            u[:, 1:] += 1

    u = GRID.copy()
    edge = []

    def as_another_thread_would(frame, event, argument):
        if frame.f_code is DeviceCache.write_back.__code__ and not edge:
            u[:, 0] = -1
            edge.append(True)

    sys.setprofile(as_another_thread_would)
    try:
        runnext.parallel(fn, executor=ex, device="sim:0")(u)
    finally:
        sys.setprofile(None)
    assert_alike([u[:, 0], u[:, 1:]], [np.full(60, -1.0), GRID[:, 1:] + 3])


def test_a_loop_that_goes_on_in_its_original_form_finds_its_arrays_at_home(ex):
    def fn(u):
        v, time = u * 2 + 1, 0.0
        for step in range(50):
            time += 0.5
            if step == 40:
                return v[3, 4]

    assert transfers(ex, fn, GRID) == (1, 1)


def test_a_loop_over_more_rows_than_can_stay(ex):
    def fn(u):
        for row in range(1, len(u)):
            u[row] += u[row - 1] * 0.5
        return u * 2

    transfers(ex, fn, ramp(100, 20), min_size=0)


def test_an_op_that_the_device_lacks_warns_on_its_line_before_the_call_ends(ex):
    def fn(u):
        np.reciprocal(u * 0)

    with pytest.warns(RuntimeWarning, match="reciprocal"):
        runnext.parallel(fn, executor=ex, device="sim:0")(GRID.astype(int))


# Errors


def divides_by_zero(u):
    for step in range(10):
        u += 1
        u *= 6 // (3 - step)


def overflows_a_scalar(u):
    for step in range(250, 260):
        u += 1
        u ^= step


def runs_out_of_rows(u):
    for row in range(55, 65):
        u += 1
        u += u[row] * 2


@pytest.mark.parametrize("fn", [divides_by_zero, overflows_a_scalar, runs_out_of_rows])
def test_an_error_in_mid_loop_finds_all_earlier_work_at_home(ex, fn):
    u, expected = GRID.astype("u1"), GRID.astype("u1")
    with pytest.raises((ArithmeticError, IndexError)) as theirs:
        fn(expected)
    with pytest.raises(theirs.type) as ours:
        runnext.parallel(fn, executor=ex, device="sim:0")(u)
    assert_alike(u, expected)
    assert ours.traceback[-1].lineno == theirs.traceback[-1].lineno
    assert ex.stats().devices["sim:0"].sends == 1


def test_a_failed_device_raises_and_shows_no_array_without_its_elements(ex, device, monkeypatch):
    def fn(u):
        try:
            for _ in range(3):
                u = u * 2 + 1
        except runnext.DeviceError:
            return u

    def fail(*_):
        raise runnext.DeviceError("it is gone")

    monkeypatch.setattr(type(device), "receive", fail)
    assert_alike(runnext.parallel(fn, executor=ex, device="sim:0")(GRID), GRID)
    u = GRID.copy()
    with pytest.raises(runnext.DeviceError, match="it is gone"):
        runnext.parallel(in_place, executor=ex, device="sim:0")(u)
    assert_alike(u, GRID)


def test_a_cancelled_group_raises_and_leaves_an_array_as_it_last_came_home(ex):
    def fn(u, group):
        u += 1
        group.cancel()
        u += 1

    u = GRID.copy()
    with ex.group() as group, pytest.raises(CancelledError):
        runnext.parallel(fn, executor=ex, device="sim:0")(u, group)
    assert_alike(u, GRID + 1)


def test_ctrl_c_anywhere_leaves_the_steps_before_it_at_home(ex, monkeypatch):
    def fn(u):
        done = 0
        for _ in range(2):
            u[1:] += 1
            done += 1  # noqa: SIM113

    def call(u):
        try:
            f(u)
        except KeyboardInterrupt as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            counts[0] = max(x.f_locals.get("done", 0) for x in frames if x.f_globals is globals())
            raise

    monkeypatch.setattr(sys, "unraisablehook", ignore_interrupts)
    f, outcomes = runnext.parallel(fn, executor=ex, device="sim:0"), set()
    f(GRID.copy())
    for point in itertools.count(1, 3):
        u, counts = GRID.copy(), [2]
        was_interrupted = is_interrupted_at(point, call, u)
        (steps,) = np.unique(u[1:] - GRID[1:])
        outcomes.add((counts[0], int(steps)))
        if not was_interrupted:
            break
    assert {(0, 0), (1, 1), (2, 2)} <= outcomes <= {(0, 0), (0, 1), (1, 1), (1, 2), (2, 2)}
