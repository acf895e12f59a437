"""What deferring and fusing promise besides the right values."""

import threading
import tracemalloc
import warnings
from concurrent.futures import CancelledError
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import runnext
from runnext.tensor import pacing
from runnext.tensor.fusion import deferral, passes, sweep, tiling
from support import PATIENCE, assert_same, fail, until, with_threads_started, workers_held

pytestmark = pytest.mark.not_in_race_mode  # which defers nothing

TILE = 16
X = np.arange(1.0, 201).reshape(10, 20)


@pytest.fixture(autouse=True)
def _deferring(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_ELEMENTS", TILE)
    with np.errstate(all="ignore"):  # or a warning would be an error, and nothing be deferred
        yield


@pytest.fixture
def ex(ex):
    ex._dispatcher.fold_seconds = -1
    return ex


def is_deferring(ex):
    return any(batch.draft is not None for batch in ex._dispatcher.deferrer.open.values())


@contextmanager
def memory_traced(ex):
    with_threads_started(ex)
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def _update(a, b):
    a += 0.5 * b * b
    a *= np.exp(-b)
    return a[0, 0]


def _softmax(a, b):
    weights = np.exp(a - a.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


CHAINS = {
    "chain": lambda a, b: np.sqrt(a * a + b * b) * 2 - np.sin(a),
    "broadcast": lambda a, b: (a - b[0]) * b[:, :1] + 1,
    "slices": lambda a, b: (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]) / 4,
    "transposed": lambda a, b: (a.T * 2 + b.T) ** 2,
    "where": lambda a, b: np.where(a > b, a - b, 0).clip(0, 0.5).astype(np.float32),
    "sum": lambda a, b: ((a - b) ** 2).sum(),
    "sum of rows": lambda a, b: (a * b + 1).sum(axis=0),
    "mean of each row": lambda a, b: abs(a - b).mean(axis=1),
    "max": lambda a, b: abs(a[1:] - b[:-1]).max(),
    "any": lambda a, b: (a * b > 2).any(),
    "std": lambda a, b: a.std(),
    "in place": _update,
    "softmax": _softmax,
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_makes_no_temporary_of_full_size(ex, monkeypatch, name):
    monkeypatch.setattr(tiling, "TILE_ELEMENTS", 4096)
    a, b = np.random.default_rng(0).random((2, 2000, 1000))
    tensors = ex.tensor(a), ex.tensor(b)
    with memory_traced(ex):
        actual = CHAINS[name](*tensors).numpy()
        _, peak = tracemalloc.get_traced_memory()
    assert peak < actual.nbytes + a.nbytes // 4
    np.testing.assert_allclose(actual, CHAINS[name](a, b), rtol=1e-12, strict=True)


@pytest.fixture
def exponentials(monkeypatch):
    """The size of each tile that `exp` is called on."""
    sizes, call = [], sweep.Sweep._call

    def counting(self, step):
        kernel, *rest = call(self, step)

        def counted(x, out):
            sizes.append(x.size)
            kernel(x, out=out)

        return counted if kernel is np.exp else kernel, *rest

    monkeypatch.setattr(sweep.Sweep, "_call", counting)
    return sizes


@pytest.mark.parametrize(
    "use",
    [
        lambda y: [y * y + y],
        lambda y: [y + 1, y * 2],
        lambda y: [y / y.max()],
        lambda y: [y[1:] - y[:-1]],
        lambda y: [y + 1, np.array(y * 2), y * 3],
    ],
)
def test_a_value_that_is_used_twice_is_computed_once(ex, exponentials, use):
    assert_same(use(np.exp(ex.tensor(X))), use(np.exp(X)))
    assert sum(exponentials) == X.size
    assert max(exponentials) <= TILE


def test_a_wide_step_does_not_cut_the_rows_that_later_steps_need_whole(ex):
    def program(x):
        return (x.sum(axis=2) + 1)[:, ::-1] * 2

    wide = np.arange(240).reshape(5, 4, 12)
    assert_same(program(ex.tensor(wide)), program(wide))


def test_a_dropped_value_is_kept_for_a_later_batch(ex):
    with workers_held(ex):
        first = ex.tensor(X) + 1
        ex._dispatcher.start_deferred()
        second = first * 2
        del first
    assert_same(second, (X + 1) * 2)


@pytest.mark.parametrize("ufunc", [np.fmax, np.fmin])
def test_tiles_do_not_change_which_zero_is_picked(ex, ufunc):
    zeros = np.zeros((37, 3))
    actual = ufunc(ex.tensor(zeros), ex.tensor(-zeros)).numpy()
    assert actual.tobytes() == ufunc(zeros, -zeros).tobytes()


def _rebind(x):
    return x + 1


def _add_in_place(x):
    x += 1
    return x


@pytest.mark.parametrize("step", [_rebind, _add_in_place])
def test_a_long_loop_holds_bounded_memory(ex, monkeypatch, step):
    monkeypatch.setattr(deferral, "MAX_OPS", 16)
    x, steps = ex.zeros(2 * TILE), 10_000
    with memory_traced(ex):
        for _ in range(steps):
            x = step(x)
            if not ex._scheduler.has_gil:  # nothing paces it while the system holds up a worker
                until(lambda: len(ex._scheduler.blocked) < 16)
        # Not bytes, which one large table of the interpreter's can outweigh.
        blocks = len(tracemalloc.take_snapshot().traces)
    assert_same(x, np.full(2 * TILE, float(steps)))
    assert blocks < 3 * steps  # a step that is held takes 15 or more


def test_a_backlog_shrinks_back_to_its_window(monkeypatch):
    scheduler = SimpleNamespace(blocked=[None] * 11)
    op = SimpleNamespace(_wait=lambda timeout: scheduler.blocked.pop())
    monkeypatch.setattr(pacing, "_running_op", lambda _: op)
    pacing.keep_pace(scheduler, 8)
    assert len(scheduler.blocked) == 8


def test_planning_a_loop_of_writes_takes_linear_work(ex, monkeypatch):
    pairs, may_overlap = [], passes.may_overlap
    monkeypatch.setattr(passes, "may_overlap", lambda *x: pairs.append(x) or may_overlap(*x))
    x, y = ex.tensor(X), ex.tensor(X)
    for _ in range(100):
        x += y
    assert_same(x, 101 * X)
    assert 0 < len(pairs) < 10 * 100


def test_an_operand_whose_shape_arrives_while_the_op_is_planned(ex, monkeypatch):
    source, planner = runnext.Future(), ex._dispatcher._planner
    x, plan = ex.tensor(source), planner.plan

    def plan_and_deliver(record):
        made = plan(record)
        source.set_result(X)
        assert x.shape == X.shape
        return made

    monkeypatch.setattr(planner, "plan", plan_and_deliver)
    assert_same(x + 1, X + 1)


def test_a_batch_starts_by_itself_once_it_is_full(ex):
    x = ex.tensor(X)
    for _ in range(deferral.MAX_OPS - 1):
        x += 1
    assert is_deferring(ex)
    x += 1
    assert not is_deferring(ex)


@contextmanager
def warnings_caught():
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="warn"):
        warnings.simplefilter("always")
        yield caught


def _careless(x):
    infinite = x / 0
    harmless = infinite + 1
    undefined = harmless * 0
    with np.errstate(over="ignore"):
        unreported = x * 1e308
    both = np.log(x - 100)
    unreported += undefined
    x *= 1e308
    return undefined, unreported, both, x


def test_each_op_warns_once_and_names_its_line(ex):
    with warnings_caught() as expected:
        _careless(X.copy())
    with warnings_caught() as actual:
        results = _careless(ex.tensor(X))
        assert is_deferring(ex)
        for result in results:
            result.numpy()
    assert len(expected) == 5
    assert list(map(str, actual)) == list(map(str, expected))


def test_a_sum_that_overflows_only_as_its_parts_are_joined_warns_once(ex):
    with warnings_caught() as caught:
        assert ex.tensor(np.full(200, 1e306)).sum().numpy() == np.inf
    assert [(str(x.message), x.filename) for x in caught] == [
        ("overflow encountered in reduce", __file__)
    ]


def test_an_op_that_raises_fails_alone(ex):
    x = ex.tensor(X)
    before = x + 1
    with np.errstate(divide="raise"):
        failed = before / 0
    after, tainted = before * 2, failed + before
    assert_same((before, after), (X + 1, (X + 1) * 2))
    for tensor in (failed, tainted):
        with pytest.raises(FloatingPointError):
            tensor.numpy()


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda x, small: small.__setitem__(..., (x * np.nan).max()), ValueError),
        (lambda x, small: small.__setitem__(..., x.astype(int).sum()), OverflowError),
        (lambda x, small: np.power(small, small - 1, out=x), ValueError),
        (lambda x, small: np.power(small, small - 1), ValueError),
    ],
)
def test_an_op_that_fails_on_a_value_spares_its_neighbours(ex, write, error):
    x, small, other = ex.tensor(X), ex.zeros(X.shape, np.int8), ex.tensor(X)
    before = other + 1
    result = write(x, small)
    assert_same((before, other + 2), (X + 1, X + 2))
    with pytest.raises(error):
        (small if result is None else result).numpy()


def test_a_failed_input_fails_only_what_depends_on_it(ex):
    source, x = runnext.Future(), ex.tensor(X)
    late = ex.tensor(source, spec=runnext.TensorSpec(X.shape, X.dtype))
    before, tainted, after = x + 1, (late + x) * 2, x + 2
    assert_same((before, after), (X + 1, X + 2))
    source.set_exception(KeyError("input"))
    with pytest.raises(KeyError, match="input"):
        tainted.numpy()


def test_a_group_waits_for_its_deferred_ops(ex):
    array = X.copy()
    x = ex.tensor(array, copy=False)
    with ex.group():
        x *= 2
        assert is_deferring(ex)
    assert_same(array, X * 2)


def test_a_failure_in_a_group_cancels_its_deferred_ops_and_no_others(ex):
    x, made = ex.tensor(X), []
    outside = x + 1

    def block():
        with ex.group() as group:
            made.append(x * 2)
            assert is_deferring(ex)
            group.submit(fail, KeyError("task")).exception()

    with pytest.raises(ExceptionGroup) as raised:
        block()
    assert [type(error) for error in raised.value.exceptions] == [KeyError]
    with pytest.raises(CancelledError):
        made[0].numpy()
    assert_same((outside, x * 3), (X + 1, X * 3))


def test_an_error_in_a_fused_pass_fails_its_group(ex, monkeypatch):
    monkeypatch.setattr(sweep.Scratch, "allocate", lambda self: fail(MemoryError()))
    with pytest.raises(ExceptionGroup) as raised, ex.group():
        result = ex.tensor(X) * 2 + 1
    assert [type(error) for error in raised.value.exceptions] == [MemoryError]
    with pytest.raises(MemoryError):
        result.numpy()


def test_shutdown_runs_an_open_batch(ex):
    array = X.copy()
    x = ex.tensor(array, copy=False)
    x += 1
    doubled = x * 2
    assert is_deferring(ex)
    ex.shutdown()
    assert_same(array, X + 1)
    assert_same((doubled, doubled.sum()), ((X + 1) * 2, (X + 1).sum() * 2))


def test_shutdown_can_cancel_an_open_batch(ex):
    array = X.copy()
    x = ex.tensor(array, copy=False)
    x += 1
    ex.shutdown(cancel_futures=True)
    with pytest.raises(CancelledError):
        x.numpy()
    assert_same(array, X)


def test_the_batch_of_a_thread_that_has_ended_runs_when_it_is_needed(ex):
    x = ex.tensor(X)

    def add():
        with np.errstate(all="ignore"):
            np.add(x, 1, out=x)

    thread = threading.Thread(target=add)
    thread.start()
    thread.join()
    assert is_deferring(ex)
    assert_same(x * 2, (X + 1) * 2)


def in_threads(count, work):
    """Each thread's result. All are alive at once, so that each has a batch of its own."""
    meeting, results = threading.Barrier(count), {}

    def run(index):
        with np.errstate(all="ignore"):
            results[index] = work(index, lambda: meeting.wait(PATIENCE))

    threads = [threading.Thread(target=run, args=(index,)) for index in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[index] for index in range(count)]


@pytest.mark.usefixtures("eager_switching")
def test_threads_read_one_pending_tensor_and_write_their_own_parts_of_another(ex):
    shared, target = ex.tensor(X) * 2, ex.zeros((4, *X.shape))

    def work(index, meet):
        meet()
        total = shared * index
        for _ in range(40):
            target[index] += shared + index
            total = total + shared
        return total

    assert_same(in_threads(4, work), [X * 2 * (index + 40) for index in range(4)])
    assert_same(target, np.stack([(X * 2 + index) * 40 for index in range(4)]))


def test_threads_that_take_turns_see_each_others_deferred_writes(ex):
    x, expected = ex.tensor(X), X.copy()

    def take_turn(x, turn):
        seen = x + 0
        x[1:] = x[:-1] * 3 % 101 + turn
        return seen

    def work(index, meet):
        seen = []
        for turn in range(30):
            if turn % 3 == index:
                seen.append(take_turn(x, turn))
            meet()
        return seen

    seen = [take_turn(expected, turn) for turn in range(30)]
    assert_same(in_threads(3, work), [seen[index::3] for index in range(3)])
    assert_same(x, expected)
