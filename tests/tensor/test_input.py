"""Arrays as people bring them give what NumPy gives, or an error that says why not."""

import numpy as np
import pytest

import runnext
from support import AWKWARD, assert_same, awkward


def program(x):
    return x + 1, (x * x).sum(), x.T.reshape(-1), np.stack([x, x]), np.sort(x, axis=None), x.copy()


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("kind", AWKWARD)
def test_as_a_tensor(either, tmp_path, kind, copy):
    array = awkward(kind, tmp_path)
    expected = program(np.asarray(array))
    assert_same(program(either.tensor(array, copy=copy)), expected)
    assert_same(program(either.tensor(either.submit(lambda: array), copy=copy)), expected)


@pytest.mark.parametrize("kind", AWKWARD)
def test_as_a_plain_operand(either, tmp_path, kind):
    array = awkward(kind, tmp_path)
    result = either.tensor(np.ones(array.shape)) * array
    np.testing.assert_array_equal(result, array)


def test_copy_copies_and_borrow_borrows(ex):
    array = np.zeros(3)
    copied, borrowed = ex.tensor(array), ex.tensor(array, copy=False)
    borrowed += 1
    borrowed.event.wait()
    assert_same((copied, array), (np.zeros(3), np.ones(3)))


def test_a_read_only_array_is_never_written(ex, tmp_path):
    tensor = ex.tensor(awkward("read-only", tmp_path), copy=False)
    with pytest.raises(ValueError, match="read-only"):
        tensor[0] += 1
    assert not tensor.numpy().flags.writeable


@pytest.mark.parametrize(
    "array",
    [np.array(["b", "a"]), np.array(["2026-01-02", "2025-01-01"], "M8[D]"), np.ones(2, "i2,f4")],
    ids=["text", "dates", "records"],
)
def test_other_dtypes(either, array):
    def rearrange(x):
        return x[::-1], np.concatenate([x, x]), x == x[::-1], x.copy(), np.sort(x)

    assert_same(rearrange(either.tensor(array)), rearrange(array))


def test_a_masked_array_keeps_its_mask_or_is_refused(ex):
    masked = np.ma.array([1.0, 2.0], mask=[False, True])
    assert (ex.zeros(2) + masked).tolist() == [1.0, None]
    with pytest.raises(TypeError, match=r"MaskedArray.*np.asarray"):
        ex.tensor(masked)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (None, {}, TypeError, "NoneType"),
        ([1, 2], {"copy": False}, ValueError, "cannot borrow this list"),
        (np.ones(2), {"copy": False, "dtype": "f4"}, ValueError, "as float32"),
        (np.ones(2), {"spec": (2,)}, TypeError, "TensorSpec"),
        (np.ones(2), {"spec": runnext.TensorSpec(3)}, ValueError, "spec says"),
        (np.ones(2), {"device": "tpu"}, runnext.DeviceError, "no device 'tpu'"),
    ],
)
def test_refusals(ex, source, options, error, message):
    with pytest.raises(error, match=message):
        ex.tensor(source, **options)


def test_empty_and_zeros(ex):
    assert ex.empty((2, 3), "i2").spec == runnext.TensorSpec((2, 3), "i2")
    assert_same(ex.zeros(2, bool), np.zeros(2, bool))
