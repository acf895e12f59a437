"""Dependencies, `gather`, `options` and `map`."""

import concurrent.futures as cf
import contextvars
import decimal
import itertools

import numpy as np
import pytest

import runnext
from support import PATIENCE, fail, workers_held


def test_futures_as_arguments_arrive_as_values(ex):
    three = ex.submit(int, "3")
    assert ex.submit(pow, three, three).result() == 27
    assert ex.submit(pow, 2, exp=three).result() == 8
    assert ex.submit(dict, fn=three, self=1).result() == {"fn": 3, "self": 1}


def test_only_our_futures_are_dependencies_and_containers_are_not_searched(ex):
    ours, standard = runnext.Future(), cf.Future()
    assert ex.submit(lambda a, b: (a, b), [ours], standard).result(PATIENCE) == ([ours], standard)


def test_a_value_that_is_a_future_is_not_unwrapped_again(ex):
    inner = runnext.Future()
    assert ex.submit(lambda x, y: x, ex.submit(lambda: inner), 0).result(PATIENCE) is inner


def test_dependants_share_the_first_failure_and_do_not_run(ex):
    first, second, ran = KeyError(1), KeyError(2), []
    slow = runnext.Future()
    dependant = ex.submit(lambda *a: ran.append(1), slow, ex.submit(fail, second))
    further = ex.options(after=[dependant]).submit(ran.append, 2)
    slow.set_exception(first)
    assert further.exception() is dependant.exception() is first
    assert not ran


def test_cancelling_a_task_cancels_its_dependants_but_not_its_inputs(single):
    with workers_held(single):
        source = single.submit(int)
        middle = single.submit(abs, source)
        last = single.submit(abs, middle)
        assert middle.cancel()
    cf.wait([last])
    assert last.cancelled()
    assert source.result() == 0


@pytest.mark.parametrize("ending", ["result", "failure", "cancel"])
@pytest.mark.not_in_race_mode
def test_nothing_recurses_on_a_deep_graph(ex, ending):
    head = tail = runnext.Future()
    for _ in range(50_000):
        tail = ex.submit(int.__add__, tail, 1)
    if ending == "result":
        head.set_result(0)
        assert tail.result() == 50_000
    elif ending == "failure":
        head.set_exception(KeyError())
        assert isinstance(tail.exception(), KeyError)
    else:
        head.cancel()
        cf.wait([tail])
        assert tail.cancelled()


@pytest.mark.not_in_race_mode
def test_a_wide_graph(ex):
    hub = runnext.Future()
    total = ex.submit(sum, ex.gather(ex.submit(abs, hub) for _ in range(50_000)))
    hub.set_result(-1)
    assert total.result() == 50_000


def test_gather_takes_any_future_event_or_value(ex):
    standard, event = cf.Future(), runnext.Event()
    gathered = ex.gather([ex.submit(int), standard, event, "plain"])
    standard.set_result(1)
    event.settle()
    assert gathered.result() == [0, 1, None, "plain"]
    assert ex.gather([]).result() == []


def test_gather_passes_on_a_standard_future_s_failure_or_cancellation(ex):
    failed, cancelled = cf.Future(), cf.Future()
    failed.set_exception(KeyError())
    cancelled.cancel()
    assert isinstance(ex.gather([failed]).exception(), KeyError)
    with pytest.raises(cf.CancelledError):
        ex.gather([cancelled]).result()


def test_options_add_up(single):
    first, second = runnext.Future(), runnext.Event()
    submitter = single.options(name="save", after=first).options(after=[second], device=" CPU ")
    future = submitter.submit(int)
    for release in (lambda: first.set_result(None), second.settle):
        single.submit(int).result()
        assert not future.done()
        release()
    assert future.result() == 0
    assert "'save'" in repr(future)
    assert list(submitter.map(abs, [-1])) == [1]


def test_bad_options(ex):
    with pytest.raises(TypeError, match="after="):
        ex.options(after=[3])
    with pytest.raises(TypeError, match="name"):
        ex.options(name=3)
    with pytest.raises(runnext.DeviceError, match="no device 'tpu:0'; it has 'cpu'"):
        ex.options(device="tpu:0")


def test_a_task_gets_a_copy_of_its_submitter_s_context(single):
    variable = contextvars.ContextVar("variable", default="unset")

    def submit_with(value):
        variable.set(value)
        return single.submit(variable.get)

    assert contextvars.Context().run(submit_with, "set").result() == "set"
    contextvars.Context().run(single.submit, variable.set, "leak").result()
    assert contextvars.Context().run(single.submit, variable.get).result() == "unset"
    assert (
        single.submit(lambda: single.submit(variable.set, 1).result() and variable.get()).result()
        == "unset"
    )


def test_errstate_follows_the_task(ex):
    with np.errstate(divide="raise"):
        raising = ex.submit(np.divide, 1.0, 0.0)
    with np.errstate(divide="ignore"):
        quiet = ex.submit(np.divide, 1.0, 0.0)
    assert isinstance(raising.exception(), FloatingPointError)
    assert quiet.result() == np.inf


@pytest.mark.parametrize("buffersize", [None, 1, 100])
def test_map_keeps_order_and_stops_at_the_shortest(ex, buffersize):
    results = ex.map(pow, range(5), itertools.repeat(2), chunksize=3, buffersize=buffersize)
    assert list(results) == [0, 1, 4, 9, 16]


def test_map_over_an_endless_input_pulls_only_its_buffer_ahead(ex):
    pulled, gates = itertools.count(), []

    def inputs():
        for number in pulled:
            gates.append(gate := runnext.Future())
            if number < 100:
                gate.set_result(number)
            yield gate

    ran = []
    results = ex.map(lambda number: ran.append(number) or number, inputs(), buffersize=8)
    assert list(itertools.islice(results, 100)) == list(range(100))
    results.close()
    assert next(pulled) == 108
    for gate in gates[100:]:
        gate.set_result(-1)
    ex.shutdown()
    assert sorted(ran) == list(range(100))


def test_a_map_that_nobody_reads_still_runs(ex):
    ran = []
    ex.map(ran.append, range(10))
    ex.shutdown()
    assert sorted(ran) == list(range(10))


def test_a_map_that_times_out_cancels_the_rest(single):
    ran = []
    with workers_held(single), pytest.raises(TimeoutError):
        next(single.map(ran.append, range(3), timeout=0.001))
    single.shutdown()
    assert not ran


def test_map_raises_a_task_s_error_in_its_place(ex):
    results = ex.map(int, ["1", "x", "3"])
    assert next(results) == 1
    with pytest.raises(ValueError, match="invalid literal"):
        next(results)


@pytest.mark.parametrize(("buffersize", "error"), [(0, ValueError), (1.5, TypeError)])
def test_a_bad_buffersize(ex, buffersize, error):
    with pytest.raises(error, match="buffersize"):
        ex.map(abs, [1], buffersize=buffersize)


def test_each_task_has_its_own_decimal_context(single):
    def rough():
        before, decimal.getcontext().prec = decimal.getcontext().prec, 3
        return before

    with decimal.localcontext(prec=12):
        assert [single.submit(rough).result() for _ in range(2)] == [12, 12]
        assert decimal.getcontext().prec == 12


def test_tasks_start_with_the_variables_that_the_initializer_has_set():
    variable = contextvars.ContextVar("variable")

    def initialize():
        variable.set("initial")
        decimal.getcontext().prec = 40

    async def change():
        seen = variable.get(), decimal.getcontext().prec
        variable.set("own")
        decimal.getcontext().prec = 3
        await ex.submit(int)
        return *seen, variable.get()

    with decimal.localcontext(prec=12), runnext.Executor(1, initializer=initialize) as ex:
        assert [ex.submit(change).result() for _ in range(2)] == [("initial", 40, "own")] * 2
        assert decimal.getcontext().prec == 12
