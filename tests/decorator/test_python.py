"""Under `parallel`, Python means what it meant.

No decorated function here holds an `assert`: pytest rewrites those, and it would run unchanged.
"""

import ast
import collections
import copy
import functools
import inspect
import linecache
import pickle
import runpy
import sys
import threading
import traceback
import warnings

import numexpr
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import scipy.stats

import runnext
from wrapped import assert_alike, observe, ramp

pytestmark = [pytest.mark.filterwarnings("always"), pytest.mark.not_in_race_mode]

X = ramp(1000)
X.flags.writeable = False
SCALE = 2

cases = []


def case(fn):
    """It takes an array, and returns all that it saw."""
    cases.append(fn)
    return fn


@pytest.fixture
def fuse(ex):
    return functools.partial(runnext.parallel, executor=ex, min_size=0)


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return first + next(number for number, line in enumerate(lines) if text in line)


# Order and effects


@case
def operands_are_evaluated_left_to_right(x):
    log = []

    def seen(name, value):
        log.append((name, x[0]))
        return value

    x += 1
    seen("target", x)[seen("index", slice(2))] = seen("a", x)[:2] * 2 + seen("b", x)[:2]
    seen("target", x)[seen("index", slice(2))] += seen("c", x)[:2] * 2
    return np.where(seen("if", x) > 3, seen("then", x) * 2, seen("else", x) - 1), log


@case
def an_operand_is_changed_in_mid_expression(x):
    def clear():
        x[:] = 0
        return 1

    return x * 2 + clear() * x + (x + 1)


@case
def a_name_is_rebound_in_mid_expression(x):
    return x * 2 + (x := x + 1) * x


@case
def what_is_skipped_is_not_evaluated(x):
    y = x * 2 + 1 if x.ndim else x + x[1:]
    return y, (x.size or x[x.size] + 1), (x.min() > 99 > (x + x[1:]).max())


@case
def all_values_come_before_any_target(x):
    y = x + 1
    x, y = y * 2, x * 3
    x[:], y[:] = y + 1, x + 1
    return x, y


# Errors and warnings


def _bad_shape(x, y):
    return y + x[1:]


def fails_on_its_shapes(x, y):
    x += 1
    y *= x
    y[:] = x * 2 + x[1:]
    x += 100


def fails_on_a_cast(x, y):
    x += 1
    y *= x
    y += x * 1j
    x += 100


def fails_on_a_leaf(x, y):
    x += 1
    y *= x
    y += x * x[x.size]
    x += 100


def fails_on_a_scalar(x, y):
    x += 1
    y *= x
    y += x * (SCALE / 0)
    x += 100


def fails_in_a_helper(x, y):
    x += 1
    y *= x
    y += _bad_shape(x, y * 2)
    x += 100


def fails_on_a_value(x, y):
    x += 1
    y *= x
    y += np.log(x - x)
    x += 100


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (fails_on_its_shapes, ValueError),
        (fails_on_a_cast, TypeError),
        (fails_on_a_leaf, IndexError),
        (fails_on_a_scalar, ZeroDivisionError),
        (fails_in_a_helper, ValueError),
        (fails_on_a_value, FloatingPointError),
    ],
)
def test_an_error_finds_earlier_work_done_and_later_work_not(fuse, fn, error):
    def failure(f):
        x, y = X.copy(), X.copy()
        with np.errstate(all="raise"), pytest.raises(error) as caught:
            f(x, y)
        assert_alike([x, y], [X + 1, X * (X + 1)])
        frames = traceback.extract_tb(caught.tb)
        places = [(x.name, x.lineno) for x in frames if x.filename == __file__]
        return str(caught.value), places, caught.value.__context__

    f = fuse(fn)
    assert failure(f) == failure(f) == failure(fn)


def _logarithm(x):
    return np.log(x)


def test_warnings_come_in_order_and_on_their_lines(fuse):
    def fn(x):
        zero = x - x
        y = (
            np.sqrt(-x)  # on a line of its own
            + _logarithm(zero)
        )
        return y + x / zero

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fuse(fn)(X)
    assert [(str(x.message), x.filename, x.lineno) for x in caught] == [
        ("invalid value encountered in sqrt", __file__, line_of(fn, "sqrt")),
        ("divide by zero encountered in log", __file__, line_of(_logarithm, "np.log")),
        ("divide by zero encountered in divide", __file__, line_of(fn, "x / zero")),
    ]


def test_a_warning_obeys_the_filters_of_the_users_module(fuse):
    f = fuse(lambda x: x * 2 / 0 + 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", module=__name__)
        f(X), f(X)
    assert len(caught) == 1


@case
def a_handler_reads_a_temporary(x):
    try:
        t = x * 2
        t = t + 1
        u = t + x[1:]
        t = u * 3
    except ValueError:
        return t, "u" in locals()


@case
def a_finally_clause_reads_a_temporary(x):
    kept = []
    for _ in range(2):
        try:
            t = x * 2
            x = t + 1
            continue
        finally:
            kept.append(t)
    return kept


def test_a_post_mortem_reads_a_temporary(fuse):
    def fn(x):
        t = x * 2
        return t + x[1:]

    with pytest.raises(ValueError, match="broadcast") as caught:
        fuse(fn)(X)
    *_, frame = (x for x, _ in traceback.walk_tb(caught.tb) if x.f_code.co_name == "fn")
    assert_alike(frame.f_locals["t"], X * 2)


@case
def a_deleted_name_is_unbound(x):
    t = x * 2
    x += t
    del t
    try:
        return x + t  # noqa: F821
    except UnboundLocalError as error:
        return str(error)


# Scopes


@case
def a_closure_reads_a_temporary(x):
    def read():
        return t

    t = x * 2
    y = t + 1
    first = read()
    t = y * 3
    return first, t + y, read()


@case
def comprehensions_keep_their_scopes(x):
    t = x + 1
    later = (t * n + x for n in range(2))
    rows = [t * 2 + x for t in (x, t)]
    t = t * 5
    return rows, [*later]


@case
def locals_shows_the_users_names_and_no_others(x):
    t = x * 2
    y = t + 1
    return sorted(locals().items()), sorted(vars()), dir(), y


@case
def eval_reads_a_temporary(x):
    t = x * 2
    y = t + 1
    return eval("t + y"), y


def _peek(name):
    return sys._getframe(1).f_locals[name]


@case
def a_callee_reads_its_callers_frame(x):
    t = x * 2
    y = t + 1
    return _peek("t"), y


@case
def numexpr_reads_a_temporary(x):
    t = x * 2
    y = t + 1
    return numexpr.evaluate("t * SCALE"), y


@case
def a_query_reads_a_temporary(x):
    t = x * 2
    frame = pd.DataFrame({"a": t + x - 4})
    return frame.query("a > @t").a.to_numpy()


def test_cells_are_shared_with_the_enclosing_function(fuse):
    total, step = X * 0, 1

    @fuse
    def add(x):
        nonlocal total
        total = total + x * step

    add(X)
    step = 10
    add(X)
    assert_alike(total, X * 11)


def test_closures_of_one_definition_keep_their_own_cells(fuse):
    def scaling(factor):
        return fuse(lambda x: x * factor + 1)

    assert_alike([f(X) for f in map(scaling, (2, 3, X))], [X * 2 + 1, X * 3 + 1, X * X + 1])


def test_lambdas_on_one_line_are_told_apart(fuse):
    first, second = fuse(lambda x: x * 2 + 1), fuse(lambda x: x * 2 - 1)
    assert_alike([first(X), second(X)], [X * 2 + 1, X * 2 - 1])


def test_globals_are_the_modules_own(fuse, monkeypatch):
    @fuse
    def grow(x):
        global SCALE
        SCALE = SCALE * x + 1
        return globals()

    monkeypatch.setitem(globals(), "SCALE", 3)
    assert grow(X) is grow(X) is globals()
    assert_alike(SCALE, (3 * X + 1) * X + 1)


def _twice(x):
    return x * 2


def test_names_are_looked_up_on_every_call(fuse, monkeypatch):
    f = fuse(lambda x: np.exp(x) * SCALE + abs(_twice(x)))
    original, twice = f.__wrapped__, _twice
    for change in [
        lambda: None,
        lambda: monkeypatch.setattr(np, "exp", np.sqrt),
        lambda: monkeypatch.setattr(np, "exp", lambda x: x[::-1]),
        lambda: monkeypatch.setitem(globals(), "SCALE", X),
        lambda: monkeypatch.setattr(twice, "__code__", (lambda x: x * 5).__code__),
        lambda: monkeypatch.setitem(globals(), "_twice", lambda x: x - 7),
        lambda: monkeypatch.setitem(globals(), "abs", np.negative),
    ]:
        change()
        assert_alike([f(X), f(X)], [original(X)] * 2)


def test_defaults_may_change_later(fuse):
    def helper(x, by=2):
        return x * by

    def fn(x, a=1, *, b=2):
        return helper(x) * a + b

    f = fuse(fn)
    assert_alike(f(X), X * 2 + 2)
    helper.__defaults__, fn.__defaults__, fn.__kwdefaults__ = (3,), (5,), {"b": 7}
    assert_alike(f(X), X * 15 + 7)


def test_a_default_is_evaluated_once_and_shared(fuse):
    made = []

    def zeros():
        made.append(X * 0)
        return made[-1]

    @fuse
    def add(x, total=zeros()):  # noqa: B008
        total += x * 2

    add(X), add(X)
    assert_alike(made, [X * 4])


def test_recursion(fuse):
    @fuse
    def descend(x, depth):
        t = x * 2 + 1
        return t if depth == 0 else t - descend(t + 1, depth - 1) * 2 + t

    def plain(x, depth):
        t = x * 2 + 1
        return t if depth == 0 else t - plain(t + 1, depth - 1) * 2 + t

    assert_alike([descend(X, 9), fuse(plain)(X, 9)], [plain(X, 9)] * 2)


def test_other_decorators_above_and_below(fuse):
    log = []

    def logged(fn):
        log.append("decorated")

        @functools.wraps(fn)
        def wrapper(x):
            log.append("called")
            return fn(x + 1) * 10

        return wrapper

    @logged
    @fuse
    @logged
    def f(x):
        return x * 2 + 1

    assert_alike(f(X), ((X + 2) * 2 + 1) * 100)
    assert log == ["decorated", "decorated", "called", "called"]


@case
def inner_definitions_keep_their_names(x):
    def inner():
        """Words."""

    class Inner:
        y = x * 2 + 1

    names = [name for name in vars(Inner) if not name.startswith("__")]
    return inner.__qualname__, inner.__doc__, Inner.__qualname__, Inner.y, names


# Classes


def test_methods_super_and_private_names(fuse):
    class Base:
        def __init__(self):
            self.__u = X.copy()

        @fuse
        def step(self, x):
            __t = x * 2
            self.__u += __t + 1
            return self.__u * 2

    class Derived(Base):
        __u = 5

        @fuse
        def step(self, x):
            return super().step(x + 1) * self.__u + __class__.__u

        @classmethod
        @fuse
        def scaled(cls, x):
            return x * cls.__u + 1

        @staticmethod
        @fuse
        def shifted(x):
            return x * 2 + 1

    derived, u = Derived(), X * 3 + 3
    assert_alike([derived.step(X), vars(derived)], [u * 10 + 5, {"_Base__u": u}])
    assert_alike([Derived.scaled(X), derived.shifted(X)], [X * 5 + 1, X * 2 + 1])


class _Spy:
    """Notes the state of an array whenever it is touched."""

    def __init__(self, watched):
        vars(self).update(log=[], watched=watched, value=watched * 3)

    def get(self, *name):
        self.log.append(("get", *name, self.watched.copy()))
        return self.value

    def set(self, *name_and_value):
        *name, value = name_and_value
        self.log.append(("set", *name, value.copy(), self.watched.copy()))
        vars(self)["value"] = value + 1


class _Property(_Spy):
    u = property(_Spy.get, _Spy.set)


class _Hooks(_Spy):
    __getattr__, __setattr__ = _Spy.get, _Spy.set


class _Interceptor(_Spy):
    def __getattribute__(self, name):
        return self.get() if name == "u" else object.__getattribute__(self, name)


class _Table(_Spy, dict):
    __getitem__, __setitem__ = _Spy.get, _Spy.set


class _Plain(_Spy):
    def __init__(self, watched):
        super().__init__(watched)
        self.u = self.value


def _through_attribute(x, holder):
    x += 1
    y = holder.u * 2 + x
    x *= 2
    holder.u = y - holder.u
    x -= 3
    holder.u += x * 2
    x += holder.u
    return holder.log


@pytest.mark.parametrize("kind", [_Property, _Hooks, _Interceptor])
def test_attribute_hooks_run_once_each_and_in_their_place(fuse, kind):
    def run(f, kind):
        x = X.copy()
        return f(x, kind(x)), x

    f = fuse(_through_attribute)
    for each in (kind, _Plain, kind):
        assert_alike(run(f, each), run(_through_attribute, each))


def test_a_class_may_gain_a_property_between_calls(fuse):
    class Holder:
        pass

    holder, f = Holder(), fuse(lambda holder: holder.u * 2 + holder.u)
    holder.u, values = X, [X + 1, X + 2]
    assert_alike(f(holder), X * 3)
    Holder.u = property(lambda _: values.pop())
    assert_alike(f(holder), X * 3 + 5)


@case
def a_dict_subclass_sees_each_access(x):
    table = _Table(x)
    x += 1
    table["u"] = table["u"] * 2 + x
    x *= 2
    table["u"] += x * table["v"]
    return table.log


@case
def a_missing_key_is_made_in_its_place(x):
    table = collections.defaultdict(x.copy)
    x += 1
    y = table["a"] * 2
    x *= 2
    return y + table["b"], dict(table)


@case
def another_types_operator_sees_finished_work(x):
    class Other:
        __array_ufunc__ = None

        def __radd__(self, left):
            return left.copy(), x.copy()

    x += 1
    result = x * 2 + Other()
    x += 1
    return result


# Tools and source


def test_a_tracer_sees_the_original_code_and_lines(fuse):
    def fn(x):
        t = x * 2
        for _ in range(2):
            t = _twice(t) + 1
        return t

    def events(f):
        seen = []

        def trace(frame, event, argument):
            if frame.f_code.co_filename == __file__:
                seen.append((id(frame.f_code), event, frame.f_lineno, sorted(frame.f_locals)))
                return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            f(X)
        finally:
            sys.settrace(before)
        return seen

    f = fuse(fn)
    f(X)
    assert events(f) == events(fn) != []


SOURCE = "def f(x):\n    t = x * 2\n    return np.abs(t) + 1\n"


def test_a_function_with_no_source_runs_unchanged(fuse):
    namespace = {"np": np}
    exec(SOURCE, namespace)
    f = fuse(namespace["f"])
    for _ in range(2):
        assert_alike(observe(f, [X])[0], X * 2 + 1)


@pytest.mark.parametrize("when", ["before decorating", "before calling"])
@pytest.mark.parametrize(
    "edited",
    [SOURCE.replace("* 2", "* 3"), SOURCE.replace("+", "-"), "\n" + SOURCE, "def f(:", ""],
    ids=["constant", "operator", "moved", "broken", "empty"],
)
def test_a_file_that_has_changed_is_not_believed(fuse, tmp_path, edited, when):
    (path := tmp_path / "module.py").write_text(SOURCE)
    namespace = runpy.run_path(str(path), {"np": np})
    early = fuse(namespace["f"]) if when == "before calling" else None
    path.write_text(edited)
    linecache.checkcache(str(path))
    f = early or fuse(namespace["f"])
    assert_alike(observe(f, [X])[0], X * 2 + 1)


def test_a_notebooks_cell(fuse, monkeypatch):
    """IPython compiles each statement by itself, which gives other code than the whole would."""
    namespace = {"__name__": "__main__", "fuse": fuse}
    for number, factor in enumerate((2, 3)):
        name = f"<ipython-input-{number}-0a1b2c>"
        cell = "import numpy as np\n\n@fuse\n" + SOURCE.replace("2", str(factor))
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
        with warnings.catch_warnings(record=True) as caught:
            for statement in ast.parse(cell).body:
                exec(compile(ast.Module([statement], []), name, "exec"), namespace)
            assert_alike(namespace["f"](X), X * factor + 1)
        assert caught == []


# Memory with another name


class _Model:
    pass


_LOCAL = threading.local()


@case
def a_checkpoint_holds_the_latest_weights(x):
    model, name = _Model(), "w"
    model.w = x
    x *= 2
    saved = pickle.dumps(model)
    x += 1
    copied = copy.deepcopy(model)
    x *= 3
    return pickle.loads(saved).w, copied.w, getattr(model, name)[0]


@case
def a_reader_reuses_its_buffer(x):
    def frames():
        for number in (1, 2):
            x[:] = number
            yield x

    stream = frames()
    background = next(stream) * 1.0
    next(stream)
    return background


@case
def far_away_aliases_see_a_write(x):
    items, frozen, _LOCAL.array = [X] * 200 + [x], scipy.stats.norm(loc=x), x
    x *= 2
    first = items[-1][0]
    x += 1
    second = frozen.mean()[0]
    x *= 2
    return first, second, _LOCAL.array[0]


@case
def a_bytearray_shows_a_write_to_its_view(x):
    raw = bytearray(b"\1" * x.size)
    view = np.frombuffer(raw, "u1")
    view *= 2
    view += 1
    return raw[0]


@case
def a_guard_against_writing_the_input_holds(x):
    y = np.asarray(x, dtype=float)
    if y is x:
        y = y.copy()
    y -= y.max()
    return y


@case
def containers_hold_plain_arrays(x):
    ragged = np.empty(2, object)
    ragged[0], ragged[1] = x * 2, x[:5]
    return [*ragged], collections.UserDict(a=x + 1).data


@case
def scipy_fills_its_outputs(x):
    image = x.reshape(-1, 25) * 2
    distances, labels = np.zeros_like(image), np.zeros_like(image, dtype=np.int32)
    eroded, dilated = np.zeros_like(image, dtype=bool), np.zeros_like(image, dtype=bool)
    scipy.ndimage.distance_transform_edt(image > 2, distances=distances)
    scipy.ndimage.binary_erosion(image > 2, output=eroded)
    scipy.ndimage.binary_dilation(image > 14, iterations=2, output=dilated)
    scipy.ndimage.label(image > 8, output=labels)
    return distances + 1, eroded ^ dilated, labels * 2


@case
def a_shuffle_imported_inside_loses_no_rows(x):
    from numpy.random import shuffle

    y = (x * 0 + np.arange(x.size)).reshape(-1, 10) * 2
    shuffle(y)
    return np.sort(y, axis=0)


@case
def checks_of_type_take_the_same_branch(x):
    y = x * 2 + 1
    return [
        ({np.ndarray: 1}.get(type(v)), hasattr(v, "to"), inspect.isawaitable(v)) for v in (x, y)
    ]


@case
def an_element_of_an_object_array_is_replaced(x):
    old, ragged = np.zeros(len(x), int), np.empty(2, object)
    ragged[0] = old
    ragged[0] = x * 0.5 + 1
    return old, ragged[0]


def _bumped(x):
    x += 1
    return 0


@case
def a_target_is_evaluated_once(x):
    y, items = x + 1, [None]
    items[_bumped(y)] = x * 2 + 1
    return y, items


@case
def an_unpacking_that_fails_leaves_its_names_alone(x):
    try:
        y = x * 2 + 1
        y, _ = x + 1, x + 2, x + 3
    except ValueError:
        return y


@case
def a_global_may_share_its_name_with_a_comprehensions_variable(x):
    global SHADOWED
    letters = [SHADOWED * 2 for SHADOWED in "ab"]
    SHADOWED = x * 2 + 1
    return letters, SHADOWED * SHADOWED, sys.modules[__name__].SHADOWED


@case
def eval_may_be_called_by_other_code(x):
    y = x * 2 + 1  # noqa: F841
    return list(map(eval, ["y"]))


@case
def broadcast_arrays_are_read_in_silence(x):
    a, b = np.broadcast_arrays(x[:, None], x[:3])
    return a * 2 + b


@pytest.mark.parametrize("fn", cases, ids=lambda fn: fn.__name__)
def test_it_does_what_python_does(fuse, fn):
    f, expected = fuse(fn), X.copy()
    result = fn(expected)
    for _ in range(2):
        x = X.copy()
        assert_alike([f(x), x], [result, expected])
