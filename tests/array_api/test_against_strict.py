"""Every function, keyword and dtype of the standard, against array-api-strict.

That library refuses whatever the standard leaves open, so what it accepts is what must agree.
"""

import inspect
import itertools
import operator
import re
import warnings
import zlib
from functools import reduce

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.array_api import make_strategies_namespace

import runnext
import runnext.array_api as xp

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = [*xp.__array_namespace_info__().dtypes()]
NOT_STANDARD = {"broadcast_shapes", "isin", "eig", "eigvals"}  # they came after 2024.12
FUNCTIONS = [
    prefix + name
    for prefix, module in (("", strict), ("linalg.", strict.linalg), ("fft.", strict.fft))
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
    and name not in NOT_STANDARD
    and not name.endswith(("_flags", "__"))
]


def find(namespace, name):
    return reduce(getattr, name.split("."), namespace)


def parameters(name):
    return inspect.signature(find(strict, name)).parameters


ELEMENTWISE = [
    name
    for name in FUNCTIONS
    if find(strict, name).__module__.endswith("_elementwise_functions") and name != "clip"
]
UNARY = [name for name in ELEMENTWISE if len(parameters(name)) == 1]
BINARY = [name for name in ELEMENTWISE if len(parameters(name)) == 2]

# `a(*shape)` makes an array of the dtype under test, `ints` one of indices, and `square` some
# well-conditioned Hermitian matrices. `T` is that dtype, and `D` is the device.
REDUCING = ["a(2, 3)", "a()", "a(2, 3, 4), axis=(0, -1)", "a(2, 3), axis=1, keepdims=True"]
TRANSFORM = ["a(2, 6)", "a(5, 2), n=4, axis=0, norm='ortho'", "a(3), n=7, norm='forward'"]
TRANSFORM_N = ["a(2, 4)", "a(3, 2, 4), s=(2, 5), axes=(0, -1), norm='ortho'"]
SCANNING = ["a(4)", "a(0), include_initial=True", "a(2, 3), axis=-1, dtype=T, include_initial=True"]
CASES = {
    "all any count_nonzero": [*REDUCING, "a(0, 2), axis=0", "a(2), axis=()"],
    "max min mean": REDUCING,
    "sum prod": [*REDUCING, "a(0, 2), axis=0", "a(3), dtype=T", "a(3), dtype=xp.complex128"],
    "std var": [*REDUCING, "a(4, 3), axis=0, correction=1", "a(5), correction=0.5"],
    "argmax argmin": ["a(2, 3)", "a()", "a(2, 3), axis=-1", "a(2, 3), axis=0, keepdims=True"],
    "cumulative_sum cumulative_prod": SCANNING,
    "diff": ["a(5)", "a(3), n=0", "a(2, 3), axis=0, n=2, prepend=a(1, 3), append=a(2, 3)"],
    "sort argsort": ["a(2, 20)", "a(20, 2), axis=0, descending=True, stable=True", "a(0)"],
    "searchsorted": [
        "xp.sort(a(6)), a(2, 2)",
        "(v := a(6)), a(3), side='right', sorter=xp.argsort(v)",
    ],
    "unique_all unique_counts unique_inverse": ["a(3, 4)", "a()", "a(0)"],
    "unique_values": ["a()", "a(0)", "xp.repeat(a(1), 3)"],
    "nonzero": ["a(5)", "a(2, 3)"],
    "where": ["a(2, 1) == a(3), a(3), a(2, 1)", "a(3) == a(3), a(3), 1", "a() == a(), 0.5, a(2)"],
    "clip": ["a(4)", "a(4), min=1", "a(4), max=a(2, 1)", "a(2), 1, 3", "a(2), 0.5, 2.5"],
    "take": ["a(4), ints(3, 0, -1)", "a(2, 3), ints(2, 2), axis=-1", "a(3), ints()"],
    "take_along_axis": [
        "a(3), ints(2, -3)",
        "a(3, 2), xp.reshape(ints(2, 0, 1, 1), (2, 2)), axis=0",
        "a(2, 3), xp.reshape(ints(2, 0), (1, 2))",
    ],
    "broadcast_arrays": ["a(2, 1), a(3), a()", "a(2)"],
    "broadcast_to": ["a(3), (2, 3)", "a(), shape=(0, 2)", "a(2)[0], (2,)"],
    "concat": ["[a(2, 3), a(1, 3)]", "(a(2, 1), a(2, 2)), axis=-1", "[a(2, 2), a()], axis=None"],
    "stack": ["[a(2), a(2)], axis=-1", "(a(), a(2)[0])"],
    "unstack": ["a(3)", "a(2, 3), axis=-1", "a(0, 2)"],
    "expand_dims": ["a(2), axis=-1", "a(2)[0], axis=0"],
    "squeeze": ["a(1, 2, 1), (0, -1)", "a(1), axis=0"],
    "flip": ["a(2, 3)", "a(2, 3), axis=-1", "a()"],
    "moveaxis": ["a(2, 3, 4), 0, -1", "a(2, 3, 4), (0, 1), (2, 0)"],
    "permute_dims": ["a(2, 3, 4), axes=(1, 2, 0)", "a(2)[0], ()"],
    "reshape": ["a(2, 3).T, (-1,)", "a(6), shape=(2, 3), copy=False", "a(2)[0], (1,), copy=True"],
    "roll": ["a(2, 3), 1", "a(2, 3), shift=(1, -4), axis=(0, 1)"],
    "repeat": ["a(2, 2), 2", "a(2, 3), ints(0, 2, 1), axis=-1", "a(), 0", "a(2), ints(3)"],
    "tile": ["a(2), (2, 3)", "a(2, 3), (2,)", "a(), ()", "a(2), (0,)", "a(2)[0], (2,)"],
    "tril triu": ["a(3, 3)", "a(2, 3, 4), k=1", "a(4, 2), k=-2", "a(0, 2)"],
    "meshgrid": ["a(2), a(3), a(1)", "a(2), a(3), indexing='ij'", "a(2)", ""],
    "matmul linalg.matmul": ["a(2, 3), a(3)", "a(3), a(3)", "a(2, 1, 2, 3), a(2, 3, 1)"],
    "matrix_transpose linalg.matrix_transpose": ["a(2, 3, 4)"],
    "tensordot linalg.tensordot": [
        "a(2, 3), a(2, 3)",
        "a(2), a(3), axes=0",
        "a(2, 3), a(4, 2), axes=([0], [-1])",
    ],
    "vecdot linalg.vecdot": ["a(3), a(2, 3)", "a(3, 1), a(2, 3, 2), axis=-2"],
    "asarray": [
        "a(2), dtype=xp.complex128, copy=True",
        "[[True], [False]], dtype=T, device=D",
        "a(), copy=False",
        *(f"{value}, device=D" for value in ("True", "2", "2.0", "2j", "[]", "range(3)")),
    ],
    "astype": ["a(3), xp.bool", "a(3), T, copy=False", "a(2)[0], xp.complex64, device=D"],
    "from_dlpack": ["a(2, 3)", "np.arange(3), device=D, copy=True"],
    "zeros ones": ["2, device=D", "(), dtype=T, device=D", "shape=(2, 0), dtype=T, device=D"],
    "empty": ["0, device=D", "shape=(2, 0), dtype=T, device=D"],
    "full": ["2, True, device=D", "(), 3, device=D", "shape=2, fill_value=1, dtype=T, device=D"],
    "zeros_like ones_like": ["a(2, 3)", "a(2)[0]", "a(2), dtype=xp.int8, device=D"],
    "empty_like": ["a(0, 3)", "a(0), dtype=xp.int8, device=D"],
    "full_like": ["a(2), 1", "a(2)[0], fill_value=2.5, dtype=xp.float32, device=D"],
    "arange": ["3, device=D", "1, stop=2.5, step=0.5, device=D", "5, 0, -2, dtype=T, device=D"],
    "linspace": ["0, 1, 3, device=D", "0, 1, num=4, dtype=T, device=D, endpoint=False"],
    "eye": ["2, device=D", "2, 3, k=1, dtype=T, device=D"],
    "can_cast": ["T, T", "a(1), T", "xp.float64, xp.float32", "xp.uint8, xp.int16"],
    "finfo iinfo": ["T", "a(1)"],
    "isdtype": ["T, 'integral'", "dtype=T, kind=('bool', xp.float32, 'complex floating')"],
    "result_type": ["a(1), T", "T, 1", "a(), 1.0", *(f"T, xp.{name}" for name in DTYPES)],
    "linalg.cholesky": ["square()", "square(2), upper=True"],
    "linalg.det linalg.inv linalg.slogdet linalg.eigvalsh linalg.eigh": ["square()", "square(2)"],
    "linalg.cross": ["a(2, 3), a(3)", "a(3, 2), a(3, 1), axis=-2"],
    "linalg.diagonal": ["a(2, 3)", "a(2, 3, 4), offset=-1"],
    "linalg.trace": ["a(2, 3)", "a(2, 3, 4), offset=1, dtype=T"],
    "linalg.outer": ["a(2), a(3)"],
    "linalg.matrix_power": ["square(2), 3", "square(), 0", "square(), -2"],
    "linalg.matrix_rank linalg.pinv": ["a(2, 3, 4)", "square(), rtol=0.5"],
    "linalg.matrix_norm": [
        "a(2, 3)",
        *(f"a(2, 2, 3), keepdims=True, ord={x}" for x in ("'nuc'", 1, -2, "xp.inf")),
    ],
    "linalg.vector_norm": [
        *REDUCING,
        "a(2, 3), keepdims=True",
        *(f"a(2, 3, 2), axis=(2, 0), keepdims=True, ord={x}" for x in (0, 1, 3, "-xp.inf")),
    ],
    "linalg.qr": ["a(3, 2)", "a(2, 3, 2), mode='complete'"],
    "linalg.svd": ["a(3, 2)", "a(2, 2, 3), full_matrices=False"],
    "linalg.svdvals": ["a(2, 3, 2)"],
    "linalg.solve": ["square(2), a(3)", "square(), a(2, 3, 1)"],
    "fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft": TRANSFORM,
    "fft.fftn fft.ifftn fft.rfftn fft.irfftn": TRANSFORM_N,
    "fft.fftshift fft.ifftshift": ["a(3, 4)", "a(3, 4), axes=0", "a(3, 4), axes=[-1]"],
    "fft.fftfreq fft.rfftfreq": ["5, device=D", "4, d=0.5, dtype=xp.float32, device=D"],
}
CALLS = {name: calls for names, calls in CASES.items() for name in names.split()}


@pytest.fixture(autouse=True)
def _revision():
    with strict.ArrayAPIStrictFlags(api_version=xp.__array_api_version__):
        yield


def evaluate(source, namespace, dtype, device):
    rng = np.random.default_rng(zlib.crc32(source.encode()))

    def values(shape):
        numbers = rng.integers(0 if dtype[0] in "bu" else -4, 5, (2, *shape))
        return np.array(numbers[0] + 1j * numbers[1] if dtype[0] == "c" else numbers[0], dtype)

    def square(*batch):
        x = values((*batch, 3, 3))
        return put((x @ x.conj().mT + 9 * np.eye(3)).astype(dtype))

    def put(array):
        return namespace.asarray(array, device=device)

    names = {"xp": namespace, "np": np, "T": getattr(namespace, dtype), "D": device}
    names |= {"a": lambda *shape: put(values(shape)), "square": square}
    return eval(source, {**names, "ints": lambda *x: put(np.array(x, int))})


def check(found, expected, device, note=""):
    if isinstance(expected, tuple | list):
        assert isinstance(found, tuple) == isinstance(expected, tuple), note
        assert getattr(found, "_fields", ()) == getattr(expected, "_fields", ()), note
        for pair in zip(found, expected, strict=True):
            check(*pair, device, note)
    elif hasattr(expected, "__dlpack__"):
        assert type(found) is runnext.Tensor, note
        assert found.device == device, note
        found, expected = np.array(found), np.from_dlpack(expected)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), note
        if expected.dtype.kind in "fc":
            bound = 64 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(found, expected, bound, bound, err_msg=note)
        else:
            np.testing.assert_array_equal(found, expected, note)
    elif hasattr(expected, "bits"):
        for field, value in vars(expected).items():
            check(getattr(found, field), value, device, note)
    elif isinstance(expected, type(strict.int8)):
        assert getattr(strict, found.name) == expected, note
    else:
        assert (type(found), found) == (type(expected), expected), note


def accepted(fn, *args):
    """array-api-strict's result in a list, which is empty if the standard does not say."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return [fn(*args)]
    except (TypeError, ValueError, OverflowError):
        return []


def test_the_cases_leave_out_no_function_and_no_keyword():
    assert sorted(FUNCTIONS) == sorted([*ELEMENTWISE, *CALLS])
    for name, calls in CALLS.items():
        keywords = {x for x, p in parameters(name).items() if p.kind == p.KEYWORD_ONLY}
        assert keywords <= set(re.findall(r"(\w+)=", " ".join(calls))), name


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_signature_is_the_standards(name):
    ours = inspect.signature(find(xp, name)).parameters
    assert [x for x in ours if x != "options"] == [*parameters(name)]
    for theirs in parameters(name).values():
        assert ours[theirs.name].kind == theirs.kind
        if isinstance(theirs.default, int | float | str | None):
            assert ours[theirs.name].default == theirs.default
    *module, last = name.split(".")
    assert last in reduce(getattr, module, xp).__all__


@pytest.mark.parametrize("names", CASES)
def test_calls(names, device):
    for name, call in itertools.product(names.split(), CASES[names]):
        source, compared = f"xp.{name}({call})", 0
        for dtype in DTYPES:
            for expected in accepted(evaluate, source, strict, dtype, None):
                check(evaluate(source, xp, dtype, device), expected, device, f"{source} {dtype}")
                compared += 1
        assert compared, source


def extremes(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype[0] in "iu":
        return np.array([0, 1, 2, 7, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    reals = [0.0, -0.0, 0.5, -1, 2.5, np.inf, -np.inf, np.nan]
    return np.array(
        [complex(x, y) for x in reals for y in reals] if dtype[0] == "c" else reals, dtype
    )


def compare(ours, theirs, device, *operands):
    def put(namespace, device):
        return [
            namespace.asarray(x, device=device, copy=True) if isinstance(x, np.ndarray) else x
            for x in operands
        ]

    results = accepted(theirs, *put(strict, None))
    for expected in results:
        check(ours(*put(xp, device)), expected, device, repr(operands))
    return len(results)


@pytest.mark.parametrize("name", UNARY)
def test_special_values_of_one_operand(name, device):
    samples = [*map(extremes, DTYPES)]
    if name == "sign":  # the standard leaves open that of a complex infinity
        samples = [x[~np.isinf(x)] if x.dtype.kind == "c" else x for x in samples]
    assert sum(compare(find(xp, name), find(strict, name), device, x) for x in samples)


PAIRS = [*zip(DTYPES, DTYPES, strict=True), ("int8", "uint32"), ("float64", "complex64")]


def compare_binary(ours, theirs, device):
    compared = 0
    for left, right in PAIRS:
        compared += compare(ours, theirs, device, extremes(left)[:, None], extremes(right))
    for dtype, number in (("bool", True), ("uint8", 2), ("float32", 2), ("complex64", 1.5)):
        compared += compare(ours, theirs, device, extremes(dtype), number)
        compared += compare(ours, theirs, device, number, extremes(dtype))
    assert compared


@pytest.mark.parametrize("name", BINARY)
def test_special_values_of_two_operands(name, device):
    compare_binary(find(xp, name), find(strict, name), device)


OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"


@pytest.mark.parametrize("name", [*OPERATORS.split(), "eq", "ne", "lt", "le", "gt", "ge"])
def test_operators(name, device):
    compare_binary(*[getattr(operator, f"__{name}__")] * 2, device)


@pytest.mark.parametrize("name", [*OPERATORS.split(), "matmul"])
def test_operators_in_place(name, device):
    fn, square = getattr(operator, f"__i{name}__"), np.array([[1, 2], [3, 1]])
    assert sum(compare(fn, fn, device, square.astype(x), square.astype(x)) for x in DTYPES)


def test_every_pair_of_dtypes_promotes_as_the_standard_says(ex):
    device = ex.zeros(1).device
    for left, right in itertools.product(DTYPES, DTYPES):
        for name in ("add", "bitwise_or"):
            compare(
                find(xp, name), find(strict, name), device, np.ones((), left), np.ones(2, right)
            )


def test_generated_arrays_and_indices(device):
    xps = make_strategies_namespace(xp)

    @settings(max_examples=60)
    @given(st.data())
    def run(data):
        shape = data.draw(xps.array_shapes(min_dims=0, min_side=0, max_dims=3))
        array = np.array(data.draw(xps.arrays(xps.scalar_dtypes(), shape)))
        key = data.draw(xps.indices(shape, allow_newaxis=True))
        mask = np.array(data.draw(xps.arrays(xp.bool, shape[: data.draw(st.integers(0, 3))])))
        assert compare(lambda x: x[key], lambda x: x[key], device, array)
        assert compare(operator.getitem, operator.getitem, device, array, mask)

        def assign(x, where):
            x[where] = x.__array_namespace__().ones((), dtype=x.dtype, device=x.device)
            return x

        assert compare(assign, assign, device, array, mask)
        found, expected = xp.asarray(array, device=device), array.copy()
        check(assign(found, key), assign(expected, key), device)

    run()
