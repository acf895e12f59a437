"""What goes in and what comes out of a function under `parallel`."""

import asyncio
import collections
import dataclasses
import functools
import inspect
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import runnext
from support import AWKWARD, PATIENCE, workers_held
from wrapped import N, assert_alike, check, ramp

pytestmark = [pytest.mark.filterwarnings("always::RuntimeWarning"), pytest.mark.not_in_race_mode]

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Box:
    def __init__(self, value=None):
        self.value = value


def chain(a, b):
    return np.exp(-a * a) * np.sqrt(b) + 1


@runnext.parallel
def doubled(x):
    """Twice as much."""
    return x * 2


def test_positional_and_keyword_arrays_give_a_fresh_array(ex):
    a, b = ramp(), ramp() + 1
    f = runnext.parallel(executor=ex)(chain)
    result = f(a, b=b)
    assert_alike(result, chain(a, b))
    assert result.flags.owndata


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: None,
        lambda x: (x + 1, [x * 2, {"k": (x[1:], 3, "text")}]),
        lambda x: Pair(x.min(), x - 1),
        lambda x: collections.OrderedDict(a=x + 1),
        lambda x: list(x.reshape(4, -1) + 1),
        lambda x: (x.sum(), x.argmax(), (x > 2).any(), x[3], float(x[4]), len(x), x.shape),
        lambda x: np.broadcast_to(x + 1, (2, N)),
        lambda x: np.linalg.qr(x.reshape(-1, 4)),
        lambda x: (x + 1).tolist(),
    ],
)
def test_results_are_plain_and_keep_their_structure(ex, fn):
    check(ex, fn, ramp())


@pytest.mark.parametrize("kind", [Frozen, Box, lambda x: types.SimpleNamespace(value=x)])
def test_an_object_that_is_returned_holds_plain_arrays(ex, kind):
    result = runnext.parallel(lambda x: kind((x + 1,)), executor=ex)(ramp())
    assert_alike(result.value, (ramp() + 1,))


def test_results_keep_their_identities_and_views(ex):
    def fn(x, log):
        y = x + 1
        log.append(log)
        return x, y, y, x[::2], y[1:], log

    x, log = ramp(), []
    same, y, y_again, of_x, of_y, same_log = runnext.parallel(fn, executor=ex)(x, log)
    assert (same is x, y is y_again, same_log is log) == (True, True, True)
    of_x[1], of_y[0] = -1, -2
    assert (x[2], y[1]) == (-1, -2)


def test_arrays_that_the_function_stores_are_plain_afterwards(ex):
    kept = None

    class Model:
        @runnext.parallel(executor=ex)
        def step(self, x, history):
            nonlocal kept
            self.given, self.state, kept = x, {"twice": x * 2}, x * 3
            history.append(x * 4)

    model, x, history = Model(), ramp(), collections.deque()
    model.step(x, history)
    assert model.given is x
    assert_alike([model.state["twice"], kept, history[0]], [x * 2, x * 3, x * 4])


def test_a_closure_that_gets_away_sees_later_writes(ex):
    def fn(x):
        y = x + 1
        return lambda: (x * 2, np.add(y, 1, out=y), x.__iadd__(1))

    x = ramp()
    later = runnext.parallel(fn, executor=ex)(x)
    x[:] = 5
    twice, y, _ = later()
    assert_alike([twice, np.asarray(y), x], [np.full(N, 10.0), ramp() + 2, np.full(N, 6.0)])


def test_a_call_keeps_nothing_alive(ex, no_collector):
    f = runnext.parallel(lambda x: (x * 2, (x * x).sum()), executor=ex)
    x = ramp()
    watched = [weakref.ref(x), weakref.ref(f(x)[0])]
    del x
    assert [ref() for ref in watched] == [None, None]


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_input(ex, kind, tmp_path):
    def fn(x):
        return x * 2 + 1, x.sum(), x[..., None] > 3, np.sqrt(x).dtype, x.copy()

    x = AWKWARD[kind](ramp(1000, 600), tmp_path)
    actual, expected = runnext.parallel(fn, executor=ex, min_size=0)(x), fn(x)
    assert_alike(actual[:4], expected[:4])
    np.testing.assert_array_equal(actual[4], expected[4], strict=True)


def test_a_mapped_file_is_written_before_its_flush(ex, tmp_path):
    def fn(x):
        x += 2
        x.flush()
        return np.fromfile(x.filename).sum()

    mapped = np.memmap(tmp_path / "data", float, "w+", shape=N)
    assert runnext.parallel(fn, executor=ex)(mapped) == 2 * N


def test_a_read_only_argument_stays_so(ex):
    def make():
        x = ramp()
        x.flags.writeable = False
        return [x]

    for fn in (lambda x: x.__iadd__(1), lambda x: x.fill(0), lambda x: x[1:], lambda x: x.sort()):
        check(ex, fn, make=make)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses_keep_their_meaning(ex):
    def fn(x, masked, matrix):
        column = x.reshape(-1, 2)
        return x + masked, masked * x, (x * masked).sum(), column * matrix, matrix * column.T

    masked = np.ma.masked_greater(ramp(), 6)
    matrix = np.matrix([[1.0, 2], [3, 4]])
    f = runnext.parallel(fn, executor=ex)
    assert_alike(f(ramp() + 1, masked, matrix), fn(ramp() + 1, masked, matrix))


def test_other_dtypes_pass_through(ex):
    words, days = ramp().astype("U3"), ramp(dtype=int).astype("M8[D]")
    check(ex, lambda x, w, d: (w[x > 4], d + x.astype(int), x.astype(str)), ramp(), words, days)


def test_an_executors_tensor_is_written_in_place(ex):
    t = ex.tensor(ramp()) + 1
    runnext.parallel(lambda x: x.__imul__(2), executor=ex)(t)
    assert_alike(t.numpy(), (ramp() + 1) * 2)


def test_an_op_with_an_executors_tensor_has_read_the_argument_on_return(ex):
    t, x = ex.tensor(ramp()), ramp()
    result = runnext.parallel(lambda x: t + x, executor=ex)(x)
    x[:] = 0
    assert_alike(result.numpy(), 2 * ramp())


def test_one_may_call_another(ex):
    inner = runnext.parallel(lambda x: x * 2, executor=ex)
    outer = runnext.parallel(lambda x: inner(x + 1) - 3, executor=ex)
    assert_alike(outer(ramp()), (ramp() + 1) * 2 - 3)


def test_a_nested_call_leaves_the_outer_values_alone(ex):
    def outer(x):
        y = x + 1
        z, same = runnext.parallel(lambda fresh: (fresh * 2 + y, y), executor=ex)(np.ones(N))
        y += 1
        return z, same

    assert_alike(runnext.parallel(outer, executor=ex)(ramp()), (ramp() + 3, ramp() + 2))


def test_it_runs_in_tasks_and_in_threads_on_one_array(ex):
    x, f = ramp(4 * N), runnext.parallel(chain, executor=ex)
    with ThreadPoolExecutor(2) as threads:
        futures = [pool.submit(f, x, x + n) for n in range(4) for pool in (ex, threads)]
    for index, future in enumerate(futures):
        assert_alike(future.result(), chain(x, x + index // 2))


def test_its_values_can_go_to_tasks_and_threads(ex):
    def fn(x):
        y = x + 1
        with ThreadPoolExecutor(2) as threads:
            parts = [pool.submit(lambda v: (v * 2).sum(), y) for pool in (ex, threads)]
            threads.submit(x.__iadd__, y).result()
        return [part.result() for part in parts], x * 2

    check(ex, fn, ramp())


def test_it_does_not_wait_for_a_later_task_that_declared_its_argument(single):
    x, go = ramp(), threading.Event()
    f = runnext.parallel(lambda x: go.wait(PATIENCE) and x * 2, executor=single)
    with workers_held(single):
        twice = single.submit(f, x)
        update = single.submit(np.copyto, runnext.writes(x), twice)
        go.set()
    update.result(PATIENCE)
    assert_alike(x, ramp() * 2)


def test_it_needs_no_free_worker_no_open_executor_and_no_idle_loop(ex):
    async def in_a_loop():
        check(ex, chain, ramp(), ramp())

    with workers_held(ex):
        check(ex, chain, ramp(), ramp())
    asyncio.run(in_a_loop())
    ex.shutdown(cancel_futures=True)
    check(ex, chain, ramp(), ramp())


def test_the_wrapper_stands_in_for_the_function():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice as much.")
    assert list(inspect.signature(doubled).parameters) == ["x"]
    assert pickle.loads(pickle.dumps(doubled)) is doubled


@pytest.mark.parametrize("fn", [np.sqrt, np.sum, functools.partial(chain, b=2.0)])
def test_any_callable_will_do(ex, fn):
    check(ex, fn, ramp())


def _generator(x):
    yield x


async def _coroutine(x):
    return x


async def _async_generator(x):
    yield x


class _Lazy:
    __call__ = _generator


@pytest.mark.parametrize(
    "fn", [_generator, _coroutine, _async_generator, functools.partial(_generator, 1), _Lazy()]
)
def test_generators_and_coroutines_are_refused(fn):
    with pytest.raises(TypeError, match="generator or async"):
        runnext.parallel(fn)


@pytest.mark.parametrize(
    ("fn", "options", "error", "words"),
    [
        (3, {}, TypeError, "takes a function"),
        (staticmethod(chain), {}, TypeError, "@staticmethod above"),
        (chain, {"executor": 2}, TypeError, "executor must be"),
        (chain, {"device": 0}, TypeError, "device must be"),
        (chain, {"min_size": "big"}, TypeError, "min_size must be"),
        (chain, {"min_size": 0.5}, TypeError, "min_size must be"),
        (chain, {"min_size": -1}, ValueError, "min_size must not"),
    ],
)
def test_bad_arguments(fn, options, error, words):
    with pytest.raises(error, match=words):
        runnext.parallel(fn, **options)
