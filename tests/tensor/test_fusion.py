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
from runnext.backends import host, jit, native
from runnext.graph.ir import View
from runnext.tensor.graphs import execution, recorder, routes
from runnext.tensor.runtime import backpressure
from support import (
    PATIENCE,
    assert_same,
    fail,
    programs_seen,
    until,
    with_threads_started,
    workers_held,
)

pytestmark = pytest.mark.not_in_race_mode  # which defers nothing

TILE = 16
X = np.arange(1.0, 201).reshape(10, 20)


@pytest.fixture(autouse=True)
def _deferring(monkeypatch):
    monkeypatch.setattr(host, "REFERENCE_TILE", TILE)
    monkeypatch.setattr(routes, "MAX_NUMPY_TERMS", TILE)
    with np.errstate(all="ignore"):  # or a warning would be an error, and nothing be deferred
        yield


@pytest.fixture
def ex(ex):
    ex._dispatcher.inline_seconds = -1
    return ex


def is_deferring(ex):
    return any(graph.draft is not None for graph in ex._dispatcher.recorder.open.values())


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
@pytest.mark.skipif(not native.is_available(), reason="NumPy's reductions take whole operands")
def test_a_chain_makes_no_temporary_of_full_size(ex, monkeypatch, name):
    monkeypatch.setenv("RUNNEXT_JIT", "0")  # whose import would be counted
    jit.wait()
    a, b = np.random.default_rng(0).random((2, 2000, 1000))
    tensors = ex.tensor(a), ex.tensor(b)
    with memory_traced(ex):
        actual = CHAINS[name](*tensors).numpy()
        _, peak = tracemalloc.get_traced_memory()
    assert peak < actual.nbytes + a.nbytes // 4
    np.testing.assert_allclose(actual, CHAINS[name](a, b), rtol=1e-12, strict=True)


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
def test_a_value_that_is_used_twice_is_computed_once(ex, use):
    with programs_seen() as seen:
        assert_same(use(np.exp(ex.tensor(X))), use(np.exp(X)))
    nodes = [node for program in seen for kernel in program.kernels for node in kernel.nodes]
    assert [node.function.name for node in nodes].count("exp") == 1


def test_a_wide_step_does_not_cut_the_rows_that_later_steps_need_whole(ex):
    def program(x):
        return (x.sum(axis=2) + 1)[:, ::-1] * 2

    wide = np.arange(240).reshape(5, 4, 12)
    assert_same(program(ex.tensor(wide)), program(wide))


def test_a_dropped_value_is_kept_for_a_later_graph(ex):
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
    monkeypatch.setattr(recorder, "MAX_OPS", 16)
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
    monkeypatch.setattr(backpressure, "_running_op", lambda _: op)
    backpressure.throttle(scheduler, 8)
    assert len(scheduler.blocked) == 8


def test_planning_a_loop_of_writes_takes_linear_work(ex, monkeypatch):
    pairs, may_overlap = [], View.may_overlap
    monkeypatch.setattr(View, "may_overlap", lambda *x: pairs.append(x) or may_overlap(*x))
    x, y = ex.tensor(X), ex.tensor(X)
    for _ in range(100):
        x += y
    assert_same(x, 101 * X)
    assert 0 < len(pairs) < 10 * 100


def test_an_operand_whose_shape_arrives_while_the_op_is_planned(ex, monkeypatch):
    source, cache = runnext.Future(), ex._dispatcher._meta_cache
    x, plan = ex.tensor(source), cache.look_up

    def look_up_and_deliver(record):
        made = plan(record)
        source.set_result(X)
        assert x.shape == X.shape
        return made

    monkeypatch.setattr(cache, "look_up", look_up_and_deliver)
    assert_same(x + 1, X + 1)


def test_a_graph_starts_by_itself_once_it_is_full(ex):
    x = ex.tensor(X)
    for _ in range(recorder.MAX_OPS - 1):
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


def test_an_error_in_a_graph_fails_its_group(ex, monkeypatch):
    monkeypatch.setattr(execution, "HostRun", lambda *args: fail(MemoryError()))
    with pytest.raises(ExceptionGroup) as raised, ex.group():
        result = ex.tensor(X) * 2 + 1
    assert [type(error) for error in raised.value.exceptions] == [MemoryError]
    with pytest.raises(MemoryError):
        result.numpy()


def test_shutdown_runs_an_open_graph(ex):
    array = X.copy()
    x = ex.tensor(array, copy=False)
    x += 1
    doubled = x * 2
    assert is_deferring(ex)
    ex.shutdown()
    assert_same(array, X + 1)
    assert_same((doubled, doubled.sum()), ((X + 1) * 2, (X + 1).sum() * 2))


def test_shutdown_can_cancel_an_open_graph(ex):
    array = X.copy()
    x = ex.tensor(array, copy=False)
    x += 1
    ex.shutdown(cancel_futures=True)
    with pytest.raises(CancelledError):
        x.numpy()
    assert_same(array, X)


def test_the_graph_of_a_thread_that_has_ended_runs_when_it_is_needed(ex):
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
    """Each thread's result. All are alive at once, so that each has a graph of its own."""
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


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("rows", [3000, 40_000])
def test_a_sum_rounds_the_same_inline_in_a_graph_and_alone(single, monkeypatch, waits, rows):
    monkeypatch.undo()
    values = np.random.default_rng(0).normal(size=(100_000, 2)).astype("f4")
    doubled = single.tensor(values) * 2
    if waits:
        doubled.event.wait()
    total = doubled[:rows].sum(0).numpy()
    with np.errstate(all="raise"):
        assert_same(doubled[:rows].sum(0), total)
    if rows == 3000:
        assert_same(total, (values * 2)[:rows].sum(0))


def test_products_transforms_and_linalg_are_nodes_of_one_graph(ex):
    def program(x):
        gram = (x + 1) @ x.T + np.eye(10) * 1e6
        return np.fft.rfft(np.linalg.inv(gram) * 2).real + 1

    with programs_seen() as seen:
        assert_same(program(ex.tensor(X)), program(X))
    (only,) = seen
    assert sum(kernel.library_call is not None for kernel in only.kernels) == 3


def test_a_node_that_fails_takes_only_what_is_made_from_it(ex):
    array = X.copy()
    x, target = ex.tensor(X), ex.tensor(array, copy=False)
    with programs_seen() as seen, warnings_caught() as caught:
        before = x + 1
        failed = np.linalg.inv(before[:, :10] * 0)
        tainted = np.linalg.det(failed / 0) + before
        after = np.linalg.det(x[:2, :2]) + before
        target += tainted
        assert_same(after, np.linalg.det(X[:2, :2]) + (X + 1))
        for tensor in (failed, tainted, target):
            with pytest.raises(np.linalg.LinAlgError) as raised:
                tensor.numpy()
    assert "'inv'" in raised.value.__notes__[0]
    assert __file__ in raised.value.__notes__[0]
    assert (len(seen), caught) == (1, [])
    assert_same(array, X)


def test_a_node_that_fails_fails_its_group(ex):
    with pytest.raises(ExceptionGroup) as raised, ex.group():
        np.linalg.inv(ex.tensor(np.ones((2, 2))) * 2) + 1
    assert [type(error) for error in raised.value.exceptions] == [np.linalg.LinAlgError]


def test_a_scalar_that_overflows_its_dtype_warns(ex):
    x = ex.tensor(X.astype("f4"))
    with warnings_caught() as caught:
        (x + 1e300).numpy()
    assert [(str(x.message), x.filename) for x in caught] == [
        ("overflow encountered in cast", __file__)
    ]


@pytest.mark.parametrize("number", [complex(1.7e308, 1.7e308), complex(np.inf, 1e300)])
def test_either_part_of_a_complex_scalar_may_overflow(ex, number):
    with warnings_caught() as caught:
        (ex.tensor(X.astype("c8")) + number).numpy()
    assert [str(x.message) for x in caught] == ["overflow encountered in cast"]


@pytest.mark.parametrize("later", ["always", "error"])
def test_a_warning_follows_the_filters_of_when_its_op_was_issued(ex, later):
    x = ex.tensor(X)
    with warnings.catch_warnings(), np.errstate(all="warn"):
        warnings.simplefilter("default")
        warnings.filterwarnings("ignore", "divide by zero")
        quiet, loud = (abs(x) + 1) / 0, np.sqrt(-1 - abs(x))
    assert is_deferring(ex)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(later)
        assert np.isinf(quiet.numpy()).all()
        assert np.isnan(loud.numpy()).all()
    assert [str(x.message) for x in caught] == ["invalid value encountered in sqrt"]


@pytest.mark.parametrize("value", [-np.inf, -0.0])
def test_the_power_of_a_scalar_is_no_square_root(ex, value):
    array = np.full(200, value)
    assert (ex.tensor(array).max() ** 0.5).numpy().tobytes() == (array.max() ** 0.5).tobytes()


@pytest.mark.parametrize(
    "program", [lambda x, n: np.where(x > 0, x, n), lambda x, n: np.pad(x, 1, constant_values=n)]
)
def test_a_long_integer_is_rounded_as_numpy_does(ex, program):
    array, number = np.float32([1, -1] * 100), 2**53 + 2**29 + 1
    assert_same(program(ex.tensor(array), number), program(array, number))


def test_borrowers_of_one_memory_are_one_buffer(ex):
    def program(a, b):
        a += 1
        b *= a
        a[1:] -= b[:-1]
        return a + b

    ours, theirs = X.copy(), X.copy()
    tensors = [ex.tensor(x, copy=False) for x in (ours[2:], ours[:-2])]
    assert_same(program(*tensors), program(theirs[2:], theirs[:-2]))
    assert_same(ours, theirs)


def test_an_unaligned_operand(ex):
    array = np.zeros(X.nbytes + 1, np.uint8)[1:].view(float).reshape(X.shape)
    x = ex.tensor(array, copy=False)
    x += X
    assert_same(x * x + 1, X * X + 1)


def test_a_waiter_runs_the_graphs_that_it_needs_while_every_worker_is_busy(ex):
    with workers_held(ex):
        x = ex.tensor(X)
        for _ in range(3 * recorder.MAX_OPS + 1):
            x = x + 1
        assert_same(x, X + 3 * recorder.MAX_OPS + 1)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_worker_takes_over_a_graph_from_an_interrupted_waiter(ex, monkeypatch, is_cancelled):
    run_job, x = execution.run_job, ex.tensor(X)

    def interrupted(*args):
        monkeypatch.setattr(execution, "run_job", run_job)
        run_job(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(execution, "run_job", interrupted)
    with workers_held(ex):
        x += 1
        with pytest.raises(KeyboardInterrupt):
            x.numpy()
        if is_cancelled:
            ex.shutdown(wait=False, cancel_futures=True)
    if is_cancelled:
        with pytest.raises(CancelledError):
            x.event.wait(PATIENCE)
    else:
        assert x.event.wait(PATIENCE)
        assert_same(x, X + 1)


def test_the_graphs_of_a_loop_share_their_program(ex):
    def steps(x):
        for _ in range(300):
            x = np.sqrt((x + 1) * x - x / 2)
        return x

    with programs_seen() as seen:
        assert_same(steps(ex.tensor(X)), steps(X))
    assert len(seen) > 10
    assert len(set(seen)) <= 3
