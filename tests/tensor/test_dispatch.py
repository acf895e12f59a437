"""Running inline, specs, and where errors surface."""

import asyncio
import concurrent.futures
import pickle

import numpy as np
import pytest
import trio

import runnext
from runnext import TensorSpec
from support import assert_same, workers_held

X = np.arange(6.0).reshape(2, 3)


@pytest.mark.not_in_race_mode
def test_a_cheap_op_runs_inline_and_a_costly_one_is_scheduled(ex):
    with workers_held(ex):
        cheap, costly = np.sin(ex.tensor(X)), np.sin(ex.zeros(100_000))
        dependant = costly[:2] + 1
        assert [t.event.done() for t in (cheap, costly, dependant)] == [True, False, False]
        assert repr(dependant) == "<Tensor (2,) float64 on cpu, pending>"
    assert_same(dependant, np.ones(2))


def test_shape_and_type_errors_are_raised_at_the_call(ex):
    pending = ex.tensor(runnext.Future(), spec=TensorSpec((2, 3), float))
    with pytest.raises(ValueError, match=r"\(2, 3\) \(4,\)"):
        pending + np.ones(4)
    with pytest.raises(ValueError, match="inner dimensions"):
        pending @ pending
    with pytest.raises(TypeError):
        pending << 1
    with pytest.raises(IndexError, match="axis 1 with size 3"):
        pending[0, 3]
    with pytest.raises(ValueError, match="reshape"):
        pending.reshape(4)
    with pytest.raises(ValueError, match="broadcast"):
        pending[0] = np.ones(2)


def test_an_error_of_value_is_raised_at_the_read_and_names_its_line(either):
    with np.errstate(divide="raise"):
        infinite = 1 / either.tensor(X)
    dependant = infinite.sum()
    with pytest.raises(FloatingPointError) as caught:
        dependant.numpy()
    assert f"'divide', issued at {__file__}:" in caught.value.__notes__[0]
    with pytest.raises(FloatingPointError):
        dependant.event.wait()


def test_a_failed_write_fails_later_reads_but_not_earlier_ones(either):
    tensor = either.tensor(X)
    before = tensor + 0
    with np.errstate(all="raise"):
        tensor /= 0
    with pytest.raises(FloatingPointError):
        tensor[1].numpy()
    assert_same(before, X)


def test_unknown_dimensions_flow_through_ops(ex):
    source = runnext.Future()
    rows = ex.tensor(source, spec=TensorSpec((None, 3), float))
    product = np.concatenate([rows, rows]) @ np.ones((3, 5))
    assert product.spec == TensorSpec((None, 5), float)
    assert product.sum(axis=0).shape == (5,)
    assert (rows + np.ones((2, 1))).shape == (2, 3)
    source.set_result(X)
    assert product.shape == product.spec.shape == (4, 5)


@pytest.mark.parametrize("kind", [runnext.Future, concurrent.futures.Future])
@pytest.mark.parametrize("copy", [True, False])
def test_a_future_with_no_spec(ex, kind, copy):
    source, array = kind(), X.copy()
    tensor = ex.tensor(source, copy=copy)
    result = (tensor * 2).max(axis=0)
    assert result.spec == TensorSpec()
    source.set_result(array)
    assert_same(result, (X * 2).max(axis=0))
    assert np.shares_memory(tensor.numpy(), array) != copy


def test_a_value_that_breaks_its_spec(ex):
    tensor = ex.tensor(ex.submit(np.ones, 4), spec=TensorSpec(3, float))
    with pytest.raises(ValueError, match=r"is \(4,\) float64, but its spec says \(3,\)"):
        (tensor + 1).numpy()


def test_a_failed_future_fails_its_tensor(ex):
    tensor = ex.tensor(ex.submit(int, "x"))
    with pytest.raises(ValueError, match="invalid literal"):
        _ = (tensor + 1).shape


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
def test_await(either, run):
    async def main():
        return await (either.tensor(X) + 1), await either.tensor(X).sum()

    assert_same(run(main), (X + 1, X.sum()))
    assert_same(either.submit(main).result(), (X + 1, X.sum()))


def test_tensors_outlive_their_executor():
    with runnext.Executor(1) as ex:
        tensor = np.cos(ex.zeros(100_000))
    assert np.cos(tensor * 0).sum().numpy() == 100_000
    assert ex.stats().threads == 0


def test_tensors_of_two_executors_mix(either, single):
    assert_same(either.tensor(X) + 1 + np.cos(single.zeros(100_000))[:3], X + 2)


def test_ways_out(either):
    tensor, out = either.tensor(X) + 1, np.empty((2, 3), "f4")
    assert tensor.numpy(out=out) is out
    assert_same(out, (X + 1).astype("f4"))
    assert_same(pickle.loads(pickle.dumps(tensor)), X + 1)
    assert not np.shares_memory(np.array(tensor), np.asarray(tensor))
    with pytest.raises(ValueError, match=r"out has shape \(4, 2, 3\)"):
        tensor.numpy(out=np.empty((4, 2, 3)))


@pytest.mark.parametrize("one", [True, np.uint8(1), np.int8(1)], ids=repr)
@pytest.mark.parametrize(
    "call",
    [
        lambda x, one: x.sum(axis=(one,)),
        lambda x, one: np.nansum(x, axis=(one,)),
        lambda x, one: np.pad(x, ((one, one), (one, one))),
        lambda x, one: np.roll(x, one, one),
        lambda x, one: x.var(axis=0, ddof=one),
    ],
    ids=["sum", "nansum", "pad", "roll", "var"],
)
def test_a_parameter_is_not_taken_for_an_equal_one_of_another_type(ex, call, one):
    array = np.arange(90_000.0).reshape(300, 300)
    tensor = ex.tensor(array)
    call(tensor, 1).numpy()
    try:
        expected = call(array, one)
    except TypeError:
        with pytest.raises(TypeError):
            call(tensor, one)
    else:
        np.testing.assert_allclose(call(tensor, one).numpy(), expected, strict=True)
