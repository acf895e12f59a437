"""What a tape refuses, so that no gradient is silently wrong."""

import numpy as np
import pytest

import runnext
from autodiff.taped import VALUES, gradient_of
from runnext import Tape, nn
from support import assert_same

special = pytest.importorskip("scipy.special")


def store(target, key, value):
    target[key] = value


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (np.median, "median"),
        (lambda x: np.average(x[0], weights=[x[1, 0], 1, 2]), "average"),
        (np.sinc, "sinc"),
        (special.gamma, "gamma"),
        (lambda x: np.modf(x)[0], "modf"),
        (lambda x: np.linalg.svd(x).S, "svd"),
        (lambda x: np.linalg.norm(x, 1), "norm"),
        (lambda x: x.view("V8").copy().view("f8"), "copy"),
        (lambda x: np.atleast_1d(x[0, 0], 1.0)[0], "atleast_1d"),
        (lambda x: np.broadcast_to(x, (2, 2, 3)).flatten("K"), "flatten"),
        (lambda x: abs(x * 1j), "multiply"),
        (lambda x: np.pad(VALUES, 1) * np.pad(x, 1, constant_values=x[0, 0]), "pad"),
        (lambda x: np.add(x, 1, out=np.zeros_like(x), where=VALUES > 2), "add"),
        (lambda x: nn.dequantize(*nn.quantize(x, 0, 6)), "quantize"),
        (lambda x: (nn.quantize(x, 0, 6).values + 1) * 0.5, "quantize"),
    ],
)
def test_an_op_with_no_gradient_is_named(w, fn, name):
    with Tape() as tape:
        tape.watch(w)
        harmless = (w * 2).sum()
        loss = fn(w).sum() + harmless
    with pytest.raises(RuntimeError, match=rf"^'{name}' at .*test_refusals.py:\d+ has no gradient"):
        tape.gradient(loss, w)
    assert_same(tape.gradient(harmless, w), np.full((2, 3), 2.0))


def test_a_view_as_another_type_has_no_gradient(w):
    with pytest.raises(RuntimeError, match="reads float64 as float32"):
        gradient_of(lambda x: x.view("f4") * 2, w)
    with pytest.raises(RuntimeError, match="reads float64 as float32"):
        gradient_of(lambda x: x.view("f4"), w)


def test_a_write_with_no_row_is_named(ex, w):
    def accumulates(x):
        total = ex.zeros(2)
        np.add.at(total, [0, 0, 1], x[0])
        return total

    with pytest.raises(RuntimeError, match=r"'at' at .* has no gradient"):
        gradient_of(accumulates, w)
    with pytest.raises(RuntimeError, match="'fill' has no gradient, so it cannot write"):
        gradient_of(lambda x: (x * 2).fill(0), w)


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_write_to_a_saved_value_is_named(ex, size):
    w, data = ex.tensor(np.ones(size)), ex.tensor(np.ones(size))
    with Tape(persistent=True) as tape:
        tape.watch(w)
        hidden = np.tanh(w)
        first, second = hidden.sum(), (w * data).sum()
        hidden[1:] += 1
    with pytest.raises(RuntimeError, match=r"'tanh' at .*py:\d+ saved .* by 'add' at .*py:\d+"):
        tape.gradient(first, w)
    assert tape.gradient(second, w).numpy().sum() == size
    ex.submit(np.copyto, runnext.writes(data), 2).result()
    with pytest.raises(RuntimeError, match=r"'multiply' at .* saved .* by a task"):
        tape.gradient(second, w)


def test_a_write_between_blocks_is_named(w):
    tape = Tape()
    with tape:
        tape.watch(w)
        hidden = w + 1
    hidden *= 2
    with pytest.raises(RuntimeError, match=r"the write by 'multiply' at .* did not record"):
        tape.gradient(hidden, w)


def test_arrays_that_change_afterwards_change_no_gradient(ex, w):
    plain, borrowed, owned = VALUES.copy(), VALUES.copy(), ex.tensor(VALUES)
    exposed = owned.numpy()
    with Tape() as tape:
        tape.watch(w)
        loss = w * plain + w * ex.tensor(borrowed, copy=False) + w * owned
    loss.event.wait()
    plain[...] = borrowed[...] = exposed[...] = 0
    assert_same(tape.gradient(loss, w), 3 * VALUES)


def test_a_value_can_be_read_and_is_then_a_constant(w):
    with Tape() as tape:
        tape.watch(w)
        hidden = np.exp(w)
        assert not hidden.numpy().flags.writeable
        assert hidden.argmax() == 5
        assert np.allclose(hidden, np.exp(VALUES))
        loss = (hidden * w.numpy()).sum() * float(w[0, 1])
    assert np.asarray(hidden).shape == (2, 3)
    assert_same(tape.gradient(loss, w), 2 * VALUES * np.exp(VALUES))
    assert hidden.numpy().flags.writeable


@pytest.mark.parametrize(
    "leave",
    [
        lambda ex, x: np.asarray(x),
        lambda ex, x: special.logsumexp(x),
        lambda ex, x: x * [x[0, 0], x[0, 1], x[0, 2]],
        lambda ex, x: np.add(VALUES, x, out=np.zeros((2, 3))),
        lambda ex, x: np.copyto(np.zeros((2, 3)), x),
        lambda ex, x: x * np.ma.masked_less(VALUES, 2),
        lambda ex, x: x.flat,
        lambda ex, x: store(np.zeros(2, complex), 0, x[0, 0]),
        lambda ex, x: store(ex.tensor(np.zeros((2, 3)), copy=False), ..., x),
        lambda ex, x: ex.tensor(ex.submit(lambda: x * 3)).numpy(),
        lambda ex, x: ex.submit(np.sum, x),
        lambda ex, x: ex.submit(np.copyto, runnext.writes(x), 0),
        lambda ex, x: ex.options(device="sim:0").submit(np.sum, x),
    ],
)
def test_a_value_cannot_slip_off_the_tape(leave):
    with runnext.Executor(1, devices=[runnext.SimulatedDevice()]) as ex, Tape() as tape:
        w = ex.tensor(VALUES)
        tape.watch(w)
        with pytest.raises(TypeError, match="gradient would be lost"):
            leave(ex, w * 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda ex: VALUES, "not ndarray; make one with Executor.tensor"),
        (lambda ex: [ex.tensor([1, 2])], "real floats, not of int64"),
        (lambda ex: ex.tensor([1j]), "real floats, not of complex128"),
    ],
)
def test_what_cannot_be_watched(ex, make, message):
    with pytest.raises(TypeError, match=message):
        Tape().watch(make(ex))


def test_an_element_cannot_slip_into_an_array_as_a_float(w):
    for plain in (np.zeros(2), np.zeros(2).flat):
        with pytest.raises(ValueError, match="setting"):  # NumPy's words for any failure there
            gradient_of(lambda x, plain=plain: store(plain, 0, x.sum()), w)
        store(plain, 0, w.sum())
        assert plain[0] == 21


@pytest.mark.parametrize(
    "fn", [lambda x, m: np.average(x, weights=m), lambda x, m: np.average(m, weights=x)]
)
def test_a_mask_is_not_ignored(w, fn):
    masked = np.ma.masked_greater(VALUES, 4)
    with pytest.raises(TypeError, match="MaskedArray"):
        gradient_of(lambda x: fn(x, masked), w)
