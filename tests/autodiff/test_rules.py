"""Every rule against finite differences, along random directions."""

from functools import partial

import numpy as np
import pytest

import runnext
from autodiff.cases import CAPTURED_CASES, CASES
from autodiff.taped import gradient_of
from rigs import MOCK_KIND, open_rig
from runnext import nn
from runnext.autodiff import recorder
from runnext.autodiff.rules import RULES
from runnext.nn import definitions, patches

STEP = 1e-6
each_case = pytest.mark.parametrize(("fn", "shapes"), CASES.values(), ids=CASES)
# Reached only as `Executor.tensor` refines a spec, or never with a float.
ELSEWHERE = {("tensor", 0), ("dequantize", 0)}


@pytest.fixture(scope="module")
def shared():
    with runnext.Executor(2, devices=[runnext.SimulatedDevice(latency=0)]) as executor:
        yield executor


@pytest.fixture(params=["cpu", "sim:0", "cpu, scheduled in small pieces"])
def put(request, shared, monkeypatch):
    device, _, is_scheduled = request.param.partition(",")
    if is_scheduled:
        monkeypatch.setattr(shared._dispatcher, "inline_seconds", -1.0)
        monkeypatch.setattr(patches, "MOST_BYTES", 600)
        monkeypatch.setattr(definitions, "_PIECE_ELEMENTS", 10)
    return lambda values: shared.tensor(values, device=device)


def weighted(result):
    return (result * np.random.default_rng(1).normal(size=result.shape)).sum()


def gradients(fn, tensors):
    with runnext.Tape() as tape:
        tape.watch(tensors)
        loss = weighted(fn(*tensors))
    return tape.gradient(loss, tensors)


def replayed_gradients(executor, fn, tensors):
    return executor.capture(partial(gradients, fn), tensors)(tensors)


def check(fn, shapes, put, on_host, gradients=gradients):
    rng = np.random.default_rng(2)
    arrays = [rng.uniform(0.1, 0.9, shape) for shape in shapes]
    tensors = list(map(put, arrays))
    for position, grad in enumerate(gradients(fn, tensors)):
        direction = rng.normal(size=shapes[position])
        ends = []
        for step in (STEP, -STEP):
            moved = [x + step * direction if i == position else x for i, x in enumerate(arrays)]
            ends.append(float(weighted(fn(*[on_host(np.asarray(x)) for x in moved]))))
        slope = 0.0
        if grad is not None:
            assert (grad.spec, grad.device) == (tensors[position].spec, tensors[position].device)
            slope = np.sum(grad.numpy() * direction)
        assert slope == pytest.approx((ends[0] - ends[1]) / (2 * STEP), rel=1e-5, abs=1e-6)


def slope_of(fn):
    """A function of the first gradients, whose own gradient takes a tape within a tape."""

    def slope(*tensors):
        copies = [x.copy() for x in tensors]
        grads = gradients(lambda *given: np.sin(fn(*given)), copies)
        return sum(weighted(grad) for grad in grads if grad is not None)

    return slope


@each_case
def test_gradient(fn, shapes, put, shared):
    check(fn, shapes, put, shared.tensor)


@each_case
@pytest.mark.parametrize("kind", [MOCK_KIND, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradient_through_the_cuda_driver(fn, shapes, kind, monkeypatch):
    with open_rig(kind, monkeypatch) as rig, runnext.Executor(2, devices=[rig.device]) as ex:
        check(fn, shapes, lambda values: ex.tensor(values, device=rig.device), ex.tensor)


@pytest.mark.parametrize(("fn", "shapes"), CAPTURED_CASES.values(), ids=CAPTURED_CASES)
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_gradient_of_a_move_under_capture(fn, shapes, device, shared):
    put = partial(shared.tensor, device=device)
    check(fn, shapes, put, shared.tensor, partial(replayed_gradients, shared))


@pytest.mark.parametrize("order", "AK")
def test_a_captured_move_in_the_order_of_memory(order, shared):
    fn, tensors = lambda a: a.T[::2].ravel(order), [shared.tensor(np.ones((3, 4)))]
    assert replayed_gradients(shared, fn, tensors)[0].tolist() == gradients(fn, tensors)[0].tolist()


@each_case
def test_second_gradient(request, fn, shapes, shared):
    if "max_pool" in request.node.name:
        with pytest.raises(RuntimeError, match=r"'max_pool_gradient' at .* has no gradient"):
            check(slope_of(fn), shapes, shared.tensor, shared.tensor)
    else:
        check(slope_of(fn), shapes, shared.tensor, shared.tensor)


def test_the_cases_use_every_rule(shared, monkeypatch):
    used, rule_for = set(ELSEWHERE), recorder.rule_for

    def noting(bound, position):
        used.add((bound.op.name, position))
        return rule_for(bound, position)

    monkeypatch.setattr(recorder, "rule_for", noting)
    for fn, shapes in CASES.values():
        rng = np.random.default_rng(2)
        tensors = [shared.tensor(rng.uniform(0.1, 0.9, shape)) for shape in shapes]
        with runnext.Tape() as tape:
            tape.watch(tensors)
            slope_of(fn)(*tensors)
    missing = {
        (name, position)
        for name, rules in RULES.items()
        for position in range(len(rules) if isinstance(rules, tuple) else 1)
    }
    assert missing - used == set()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1e-30, 1e-30, 2], [2e-30, 2e-30, 0]),
        ([1e-21, 1e-21, 1], [1e-21, 1e-21, 1e-42]),
        ([1e25, 1e25], [1e25, 1e25]),
        ([1e-30, 1e-30, 1e20, 1e20, 1e20], [1e30, 1e30, 1e-20, 1e-20, 1e-20]),
        ([1e30, 1e30, 0, 1e-30], [0, 0, 1e30, 0]),
        ([np.inf, 2, 3], [6, np.inf, np.inf]),
        ([np.nan, 2], [2, np.nan]),
        ([0.5] * 300 + [2] * 300, [2] * 300 + [0.5] * 300),
        ([3], [1]),
        ([], []),
    ],
)
def test_a_products_gradient_is_right_wherever_it_can_be_represented(put, values, expected):
    x = put(np.array(values, np.float32))
    with runnext.Tape() as tape, np.errstate(all="ignore"):
        tape.watch(x)
        product = x.prod()
    found = tape.gradient(product, x).numpy()
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, np.array(expected, np.float32), rtol=1e-5)


@pytest.mark.parametrize("values_of", [np.linalg.eigvalsh, lambda a: np.linalg.eigh(a)[0]])
def test_eigenvalues_may_repeat_if_their_vectors_are_unused(put, values_of):
    found = gradient_of(lambda a: values_of(a) ** 2, put(np.diag([2.0, 2.0, 5.0])))
    np.testing.assert_allclose(found.numpy(), np.diag([4.0, 4.0, 10.0]))


def test_an_eigenvector_has_a_gradient_though_other_values_repeat(put):
    def tilt(a):
        top = np.linalg.eigh(a).eigenvectors[:, 2]
        return top[0] * top[2]

    found = gradient_of(tilt, put(np.diag([2.0, 2.0, 6.0])))
    np.testing.assert_allclose(found.numpy(), [[0, 0, 0], [0, 0, 0], [0.25, 0, 0]])


def test_equal_values_keep_their_order_in_the_gradient_of_a_sort(put):
    found = gradient_of(lambda a: np.sort(a) * np.arange(4), put(np.array([1, np.nan, 0, 1])))
    assert found.tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize("fn", [np.logaddexp.reduce, partial(nn.logsumexp, axis=0)])
def test_the_gradient_of_a_log_sum_does_not_overflow(put, fn):
    values = np.array([[1000, -1000, -np.inf, 0], [1000, -1000, -np.inf, -np.inf]])
    found = gradient_of(fn, put(values))
    np.testing.assert_allclose(found.numpy(), [[0.5, 0.5, 0, 1], [0.5, 0.5, 0, 0]])


def test_tied_values_share_a_log_sums_gradient_by_their_weights(put):
    found = gradient_of(lambda a: nn.logsumexp(a, b=[1, 3, 0]), put(np.array([5, 5, 1e4])))
    np.testing.assert_allclose(found.numpy(), [0.25, 0.75, 0])


@pytest.mark.parametrize("size", [-1e9, 1e5, 1e30])
@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (nn.logsumexp, [0.5, 0.5]),
        (partial(nn.logsumexp, b=np.float32([1, 3])), [0.25, 0.75]),
        (lambda x: nn.logsumexp(x.numpy(), b=x - x.numpy() + 2), [0.25, 0.25]),
        (np.logaddexp.reduce, [0.5, 0.5]),
        (np.logaddexp2.reduce, [0.5, 0.5]),
        (lambda x: np.logaddexp(x[0], x[1]), [0.5, 0.5]),
        (lambda x: np.logaddexp2(x[0], x[1]), [0.5, 0.5]),
    ],
)
def test_a_log_sums_gradient_is_right_though_its_result_is_rounded(put, fn, expected, size):
    found = gradient_of(fn, put(np.full(2, size, np.float32)))
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-6)


def test_the_gradient_of_logaddexp_at_infinity(put):
    pairs = put(np.array([[-np.inf, -np.inf, np.inf], [-np.inf, 0, 0]]))
    found = gradient_of(lambda x: np.logaddexp(x[0], x[1]), pairs)
    assert found.tolist() == [[0, 0, 1], [0, 1, 0]]


def test_a_matrix_function_at_repeated_eigenvalues_gets_no_plausible_gradient(put):
    def exponential(a):
        values, vectors = np.linalg.eigh(a)
        return (vectors * np.exp(values)) @ vectors.T

    with np.errstate(invalid="ignore"):
        found = gradient_of(exponential, put(np.eye(2))).numpy()
    assert np.isnan(found[1, 0])  # it is 2e, which nothing that reaches the rule can tell


@pytest.mark.parametrize(
    "join", [lambda x: np.append([], x), lambda x: np.append(x, ()), lambda x: np.hstack([[], x])]
)
def test_a_join_with_an_empty_list(put, join):
    assert gradient_of(lambda x: join(x) * [2, 3], put(np.ones(2))).tolist() == [2, 3]
