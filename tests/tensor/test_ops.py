"""Every op in the op table gives NumPy's answer, or NumPy's kind of error."""

import itertools
import math
import operator
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import runnext
from runnext import ops
from runnext.ops.manipulation import JOINS
from support import assert_same, workers_held

UFUNCS = sorted({f for f in vars(np).values() if isinstance(f, np.ufunc)}, key=lambda f: f.__name__)
DTYPES = ["?", "u1", "i4", "i8", "f2", "f4", "f8", "c16", "m8[s]"]
BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and_",
    "or_",
    "xor",
    "matmul",
    "lt",
    "le",
    "eq",
    "ne",
    "gt",
    "ge",
]
IN_PLACE = "iadd isub imul itruediv ifloordiv imod ipow ilshift irshift iand ior ixor imatmul"


def sample(dtype, shape=(3, 3)):
    values = np.random.default_rng(0).uniform(0, 4, shape)
    return values.astype(int).astype(dtype) if dtype[0] in "?m" else values.astype(dtype)


def agree(ex, fn, *operands):
    """Run `fn` on copies of the arrays and on tensors of them. True if NumPy did not raise."""
    tensors = [ex.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
    arrays = [x.copy("K") if isinstance(x, np.ndarray) else x for x in operands]
    with np.errstate(all="ignore"):
        try:
            expected = fn(*arrays)
        except Exception as error:
            with pytest.raises(type(error)):
                np.asarray(fn(*tensors))
            return False
        assert_same(fn(*tensors), expected)
    return True


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda f: f.__name__)
def test_every_ufunc(either, ufunc):
    assert ops.ufunc_op(ufunc) is not None
    pairs = [(dtype, dtype) for dtype in DTYPES] + list(itertools.pairwise(DTYPES))
    assert sum(agree(either, ufunc, *map(sample, pair[: ufunc.nin])) for pair in pairs)
    if ufunc.nin == 2 and ufunc.signature is None:
        for dtype in ("?", "i4", "f4"):
            agree(either, ufunc, sample(dtype, (2, 1, 3)), sample(dtype, (4, 1)))
            agree(either, lambda x: ufunc.reduce(x, axis=1), sample(dtype))


@pytest.mark.parametrize("name", BINARY + IN_PLACE.split())
def test_every_operator(either, name):
    fn, successes = getattr(operator, name), 0
    for dtype in ("?", "u1", "i8", "f4"):
        x = sample(dtype)
        scalars = [2] if "matmul" in name else [2, 2.0, 0.5, 3.0, -1, 300, True, 1j, np.float32(2)]
        for other in (sample("u1"), [1, 2, 3], *scalars):
            successes += agree(either, fn, x, other)
            if name in BINARY:
                agree(either, fn, other, x)
    assert successes


@pytest.mark.parametrize("fn", [operator.neg, operator.pos, abs, operator.invert])
def test_unary_operators(either, fn):
    assert sum(agree(either, fn, sample(dtype)) for dtype in DTYPES)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3,), (3,)),
        ((2, 3), (3,)),
        ((3,), (5, 3, 4)),
        ((5, 1, 2, 3), (4, 3, 6)),
        ((2, 0), (0, 3)),
        ((2, 3), (4, 5)),
        ((2, 2, 3), (3, 3, 1)),
        ((), (3,)),
    ],
    ids=str,
)
def test_matmul(either, shapes):
    agree(either, np.matmul, *(sample("f8", shape) for shape in shapes))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ops.REDUCTIONS)
def test_every_reduction(either, name):
    successes = 0
    for dtype, shape, axis, keepdims in itertools.product(
        ("?", "u1", "f4"), ((), (0, 2), (2, 3, 4)), (None, 0, -1, (0,), 5), (False, True)
    ):
        options = {
            "axis": (0, 2) if axis == (0,) and len(shape) > 2 else axis,
            "keepdims": keepdims,
        }
        for caller in (
            operator.methodcaller(name, **options),
            partial(getattr(np, name), **options),
        ):
            successes += agree(either, caller, sample(dtype, shape))
    assert successes


@pytest.mark.parametrize("name", JOINS)
@pytest.mark.parametrize("axis", [0, 1, -1, 3, None])
@pytest.mark.parametrize("shapes", [((2, 3), (2, 3)), ((2, 3), (0, 3)), ((2,), (2, 1)), ((), ())])
def test_joins(either, name, axis, shapes):
    def join(a, b):
        return getattr(np, name)([a, b, a], axis=axis)

    agree(either, join, sample("i4", shapes[0]), sample("f4", shapes[1]))


OPS = [
    lambda x: np.sin(x) + x[0],
    lambda x: np.divmod(x, 2)[1],
    lambda x: x.mT @ x,
    lambda x: x.var(axis=1, ddof=1),
    lambda x: x.sum(0, np.float32),
    lambda x: np.add.reduce(x),
    lambda x: x[1, ::-1, None, 2:],
    lambda x: x[1, 2, 3],
    lambda x: x.reshape(-1, 4),
    lambda x: x.T.reshape(6, 4),
    lambda x: np.moveaxis(x, 0, -1),
    lambda x: x.transpose(1, 0, 2).ravel(),
    lambda x: np.expand_dims(x.swapaxes(0, 1), 1).squeeze(),
    lambda x: x.flatten().astype("i2").copy(),
    lambda x: np.stack([x, x], axis=2),
    lambda x: np.concatenate((x, np.ones((2, 3, 1))), axis=-1),
]


@pytest.mark.parametrize("fn", OPS)
def test_an_op_knows_its_spec_and_does_not_wait(ex, fn):
    x, source = sample("f8", (2, 3, 4)), runnext.Future()
    expected = fn(x)
    with workers_held(ex):
        result = fn(ex.tensor(source, spec=runnext.TensorSpec(x.shape, x.dtype)))
        assert result.spec == runnext.TensorSpec(expected.shape, expected.dtype)
    source.set_result(x)
    assert_same(result, expected)


@given(st.data())
def test_results_have_numpys_memory_order(data):
    """It decides whether a later reshape is a view, and so what a write changes."""
    shapes = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=3)).input_shapes
    arrays = []
    for shape in shapes:
        order = data.draw(st.permutations(range(len(shape))))
        stored = sample("f8", [shape[axis] for axis in order])
        arrays.append(np.asarray(stored).transpose(np.argsort(order)))
    with runnext.Executor(1) as ex:
        ex._dispatcher.inline_seconds = -1
        for fn in (
            np.add,
            lambda a, b: np.stack([a, a]),
            lambda a, b: a.astype("f4"),
            lambda a, b: np.concatenate([a[..., None][:0], a[..., None]]),
        ):
            actual = np.asarray(fn(*[ex.tensor(x, copy=False) for x in arrays]))
            expected = np.asarray(fn(*arrays))
            assert actual.flags.c_contiguous == expected.flags.c_contiguous
            assert actual.flags.f_contiguous == expected.flags.f_contiguous


def test_another_librarys_ufunc_has_an_op(either):
    from scipy.special import erf

    assert ops.ufunc_op(erf) is not None
    assert agree(either, erf, sample("f4"))


FALLBACKS = [
    lambda x: np.linalg.eig(x),
    lambda x: np.partition(x, 1, axis=0) + 1,
    lambda x: np.unique(x, return_counts=True),
    lambda x: np.add.reduceat(x, [0, 2]),
    lambda x: np.add.outer(x[0], x[1]),
    lambda x: np.split(x, 3),
    lambda x: np.block([[x, x], [x, x]]),
    lambda x: x.repeat(2),
    lambda x: x.sum(where=x > 1, initial=3),
    lambda x: x.imag,
    lambda x: np.percentile(x, 30),
    lambda x: x.astype(str),
]


@pytest.mark.parametrize("fn", FALLBACKS)
def test_functions_with_no_op(either, fn):
    assert agree(either, lambda x: fn(x + 1), sample("f8"))


def test_python_conversions(either):
    x = either.tensor([[1, 2], [3, 4]]) + 1
    total = x.sum()
    assert (int(total), float(total), f"{total:.1f}", hash(total)) == (14, 14.0, "14.0", 14)
    assert [0, 1, 2][x[0, 0]] == 2
    assert total > 13
    assert [row.tolist() for row in x] == x.tolist() == [[2, 3], [4, 5]]
    assert (len(x), 5 in x, str(x)) == (2, True, str(np.array([[2, 3], [4, 5]])))
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("empty", [lambda x: x[:0], lambda x: x[:0] + 1, lambda x: x.T[:0]])
def test_an_empty_part_has_its_say_in_the_order_of_a_join(either, empty, order):
    def write_through_reshape(x):
        joined = np.concatenate([empty(x), x])
        joined.reshape(-1)[:] = 7
        return joined

    assert agree(either, write_through_reshape, np.zeros((4, 4), order=order))


@pytest.mark.parametrize(("name", "shape"), [("concatenate", (9, 3)), ("stack", (3, 3, 3))])
def test_joins_with_out(either, name, shape):
    join = getattr(np, name)
    assert agree(either, lambda x, out: join([x, x, x], out=out), sample("i4"), np.zeros(shape))


@pytest.mark.parametrize("join", [np.stack, partial(np.concatenate, axis=None)])
def test_joins_with_a_number(either, join):
    assert agree(either, lambda x: join([x, 1.0]), sample("f4", (1,)).reshape(()))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("fn", [operator.mul, operator.matmul, operator.add])
def test_an_operand_with_operators_of_its_own_takes_over(ex, fn):
    from scipy import sparse

    x = sample("f8")
    for other in (np.matrix(x), sparse.csr_matrix(x)):
        assert_same(fn(ex.tensor(x), other), fn(x, other))


def test_a_scalar_acts_as_a_number(ex):
    two = ex.tensor([1, 1]).sum()
    assert ([1] * two, two * (1,), "a" * two) == ([1, 1], (1, 1), "aa")
    assert (math.trunc(two * 1.25), (two * 1.25).is_integer()) == (2, False)


def test_changes_to_the_array_object_are_refused(ex):
    tensor = ex.zeros((2, 2))
    assert tensor.flags.writeable
    assert not tensor.T.flags["C"]
    assert not hasattr(tensor, "resize")
    assert not hasattr(tensor, "setflags")
    with pytest.raises(AttributeError):
        tensor.flags.writeable = False


def test_cached_meta_is_not_reused_for_an_equal_parameter_of_another_type(either):
    tensor = either.zeros((2, 2))
    tensor.sum(axis=1)
    with pytest.raises(TypeError):
        tensor.sum(axis=1.0)
