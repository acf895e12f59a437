"""What `parallel` fuses, what that saves, and what `explain` says of it."""

import ctypes
import mmap
import re
import threading
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

import runnext
from native_rig import needs_engine
from runnext.core.native import run_job
from runnext.regions import functions, launching, region
from support import run_script
from wrapped import N, assert_alike, check, peak_bytes, ramp

pytestmark = [
    needs_engine,
    pytest.mark.filterwarnings("always::RuntimeWarning"),
    pytest.mark.not_in_race_mode,
]


def fused_ops(f):
    return int(re.match(r".*: (\d+) ops? fused", f.explain())[1])


def notes(f, source):
    """What is said under the line that has this text."""
    blocks = re.split(r"\n(?! )", f.explain())
    return " ".join(x.partition("\n")[2] for x in blocks if source in x.partition("\n")[0])


def stencil(u):
    u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1])


def through_a_mask(u):
    high = u > 4
    u[high] = u[high] * 2 + 1


def through_a_mask_in_place(u):
    u[u > 4] *= 2


def into_out(u):
    np.multiply(u + 1, u, out=u)


def in_containers(u):
    state, table = SimpleNamespace(u=u * 2), {"w": [u]}
    state.u = state.u * table["w"][0] + 1
    return state.u


def _twice(x):
    return x + x


def with_a_helper(u):
    return _twice(u + 1) * _twice(u)


class Model:
    def __init__(self, u):
        self.u = u

    def step(self):
        self.u = np.roll(self.u, 1, axis=0) - self.u


def with_a_method(u):
    model = Model(u)
    model.step()
    return model.u


@pytest.mark.parametrize(
    ("fn", "ops"),
    [
        (lambda u: (u * u + 1 > 9) & (u != 3), 5),
        (lambda u: np.where(u > 2, np.hypot(u, 2), 0).clip(1, 5).astype("f4"), 5),
        (lambda u: u[:, :1] * u[None, 0] - 1, 2),
        (lambda u: np.outer(u[0], u[1]) + 1, 2),
        (lambda u: (u - u.max(axis=1, keepdims=True)).min(axis=0), 3),
        (stencil, 3),
        (through_a_mask, 5),
        (through_a_mask_in_place, 4),
        (into_out, 2),
        (in_containers, 3),
        (with_a_helper, 4),
        (with_a_method, 2),
    ],
)
def test_it_fuses(ex, fn, ops):
    assert fused_ops(check(ex, fn, ramp(500, 400))) == ops


def test_temporaries_across_statements_take_no_memory(ex):
    def fn(a, b):
        difference = a - b
        distance = np.sqrt(difference**2 + 1)
        a += difference / distance

    f, a, b = runnext.parallel(fn, executor=ex), ramp(4 * N), ramp(4 * N)
    f(a, b)
    assert peak_bytes(f, a, b) < a.nbytes / 4


def into_rows(table):
    for i in range(1, len(table)):
        table[i] = table[i - 1] * 0.5 + 1


def into_elements(table):
    least = np.zeros(len(table))
    for i in range(len(table)):
        least[i] = (table[0] * i - table[1]).min()
    return least


@pytest.mark.parametrize("fn", [into_rows, into_elements])
def test_one_plan_serves_every_turn_of_a_loop(ex, monkeypatch, fn):
    plans, make_plan = [], region.make_plan
    monkeypatch.setattr(region, "make_plan", lambda *x: plans.append(x) or make_plan(*x))
    assert fused_ops(check(ex, fn, ramp(40, 3000))) == 3
    assert len(plans) == 1


def test_a_value_that_is_only_handed_on_may_be_anything(ex):
    def fn(other, x):
        x += x * 2
        return other, x + 1

    f, x = runnext.parallel(fn, executor=ex), ramp()
    for other in (x, x[5:], ramp(), (1, 2), None):
        expected = x[9:] * 3 + 1
        result = f(other, x[9:])
        assert result[0] is other
        assert_alike(result[1], expected)


def test_a_loop_that_has_seen_small_arrays_still_fuses_large_ones(ex):
    def fn(x):
        for _ in range(3 * region.TRIES):
            x = x * 0.5 + 1
        return x

    f = check(ex, fn, ramp(10))
    assert "its arrays are small" in notes(f, "x * 0.5")
    assert_alike(f(ramp()), fn(ramp()))
    assert fused_ops(f) == 2


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u8"])
def test_integers_compare_by_value(ex, dtype):
    def fn(x, bound):
        return (x > bound) ^ (x < 200) ^ (x == 0) ^ (x >= 255) ^ (x != 256)

    f, x = runnext.parallel(fn, executor=ex), np.arange(N).astype(dtype)
    for bound in (3, 255, -1, 256, 1000):
        assert_alike(f(x, bound), fn(x, bound))
    assert fused_ops(f) == 9


def test_an_assignment_through_a_mask_writes_no_other_element(ex):
    """Another thread may own those. Here they are on a page that cannot be written."""

    def fn(x, mask):
        x[mask] = x[mask] * 2

    memory = mmap.mmap(-1, 8 * N)
    x, mask = np.frombuffer(memory), np.arange(N) >= mmap.PAGESIZE // 8
    x[:] = 1
    first_page = ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(*first_page, mmap.PROT_READ) == 0
    f = runnext.parallel(fn, executor=ex)
    f(x, mask)
    assert fused_ops(f) == 3
    np.testing.assert_array_equal(x, 1 + mask)


@pytest.mark.parametrize("fn", [lambda x: np.sort(x, axis=1), lambda x: x.cumsum(axis=1)])
def test_an_op_along_an_axis_is_split(ex, fn):
    assert "by itself on the workers" in check(ex, fn, ramp(2000, 1000)).explain()


@pytest.mark.parametrize(
    ("fn", "make", "reason"),
    [
        (lambda x: x * 2 + 1, lambda: ramp(10), "its arrays are small"),
        (lambda x: x * 2, lambda: ramp(5000), "nothing to fuse with"),
        (lambda x: x * 2 + 1, lambda: np.ma.array(ramp()), "type is MaskedArray"),
        (lambda x: x[x.argsort()] + 1, ramp, "indexes by an array"),
        (lambda x: x @ x, ramp, "BLAS"),
        (lambda x: np.interp(x, x, x), ramp, "interp has no kernel"),
    ],
)
def test_explain_says_why_a_line_did_not_fuse(ex, fn, make, reason):
    assert reason in check(ex, fn, make()).explain()


def test_min_size_applies_to_a_region_and_not_to_the_arguments(ex):
    def fn(x):
        return x[:, None] * x + 1

    assert fused_ops(check(ex, fn, ramp(100), min_size=10_000)) == 2
    assert fused_ops(check(ex, fn, ramp(100), min_size=10_001)) == 0


def test_regions_run_on_the_device():
    with runnext.Executor(2, devices=["sim:0"]) as ex:
        f = check(ex, stencil, ramp(500, 400), device="sim:0")
        assert "3 ops fused on sim:0" in f.explain()
        assert ex.stats().devices["sim:0"].launches


def test_it_can_be_sent_by_value_after_it_has_run():
    f = runnext.parallel(lambda x: x * x + 1)
    assert_alike(f(ramp()), cloudpickle.loads(cloudpickle.dumps(f))(ramp()))


def test_first_calls_in_two_threads_round_alike(ex, monkeypatch):
    f, x = runnext.parallel(lambda x: (x * x).sum(), executor=ex), np.full(4 * N, 0.1, "f4")
    find_source, others = functions.find_source, []

    def overtaken(fn):
        monkeypatch.undo()
        (thread := threading.Thread(target=lambda: others.append((f(x), fused_ops(f))))).start()
        thread.join()
        return find_source(fn)

    monkeypatch.setattr(functions, "find_source", overtaken)
    assert [(f(x), 2)] == others


def test_a_sum_under_another_name_rounds_alike(ex):
    total, x = np.sum, np.full(4 * N, 0.1, "f4")
    sums = {runnext.parallel(lambda x: total(x * x), executor=ex, min_size=n)(x) for n in (0, 1e9)}
    assert len(sums) == 1


def test_ctrl_c_leaves_no_later_statement_done_before_an_earlier(ex, monkeypatch):
    def step(state):
        state.v = state.v + 1
        state.u += 1

    def interrupted(scheduler, job):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(launching, "run_job", interrupted)
    state = SimpleNamespace(u=np.zeros(N), v=np.zeros(N))
    with pytest.raises(KeyboardInterrupt):
        runnext.parallel(step, executor=ex)(state)
    assert state.u[0] <= state.v[0]


def test_ctrl_c_leaves_no_array_half_written(ex, monkeypatch):
    calls = []

    def interrupted(scheduler, job):
        calls.append(job)
        if len(calls) == 1:
            raise KeyboardInterrupt
        run_job(scheduler, job)

    monkeypatch.setattr(launching, "run_job", interrupted)
    u, expected = ramp(500, 400), ramp(500, 400)
    stencil(expected)
    with pytest.raises(KeyboardInterrupt):
        runnext.parallel(stencil, executor=ex)(u)
    assert_alike(u, expected)


def test_without_the_engine_it_runs_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNNEXT_COMPILED", "0")
    source = """
        import numpy as np, runnext
        f = runnext.parallel(lambda x: x * x + 1)
        print(f(np.ones(10**6)).sum(), f.explain())
    """
    said = "2000000.0 <lambda>: runs unchanged, since the native engine is not built\n"
    assert run_script(tmp_path, source).stdout == said
