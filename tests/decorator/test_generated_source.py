"""Generated functions behave the same with and without `parallel`.

RUNNEXT_TEST_EFFORT multiplies the number of programs, and RUNNEXT_TEST_SEED picks other ones.
"""

import itertools
import linecache
import os
import traceback
import warnings
from functools import partial

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import runnext
from wrapped import is_flag

from . import sources

EFFORT = float(os.environ.get("RUNNEXT_TEST_EFFORT", 1))
SEED = int(os.environ.get("RUNNEXT_TEST_SEED", 0))

pytestmark = [
    pytest.mark.not_in_race_mode,
    pytest.mark.timeout(120 * max(EFFORT, 1)),
]


def leaves(path, value):
    """Everything in it, with the way there."""
    if isinstance(value, tuple | list):
        yield path, (type(value).__name__, len(value))
        for index, item in enumerate(value):
            yield from leaves(f"{path}[{index}]", item)
    elif isinstance(value, dict):
        yield path, ("dict", *value)
        for key, item in value.items():
            yield from leaves(f"{path}[{key!r}]", item)
    elif type(value).__name__ == "State":
        yield from leaves(f"vars({path})", vars(value))
    else:
        yield path, value


def facts_about(roots, log):
    facts, arrays = {}, {}
    for path, value in itertools.chain(*itertools.starmap(leaves, [*roots, ("log", log)])):
        facts[f"type of {path}"] = type(value).__name__
        if isinstance(value, np.ndarray):
            steps = [x for x, n in zip(value.strides, value.shape, strict=True) if n > 1]
            facts[f"dtype and shape of {path}"] = value.dtype.str, value.shape
            facts[f"strides of {path}"] = steps if value.size else None
            facts[f"writeability of {path}"] = value.flags.writeable
            if not path.startswith("log"):
                arrays[path] = value
        is_numeric = isinstance(value, np.ndarray | np.generic | float | complex)
        facts[path] = np.array(value) if is_numeric else value
    pairs = [*itertools.combinations(arrays.items(), 2)]
    facts["identical arrays"] = [(p, q) for (p, x), (q, y) in pairs if x is y]
    facts["overlapping arrays"] = [(p, q) for (p, x), (q, y) in pairs if np.shares_memory(x, y)]
    return facts


def describe(error):
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    ours = [place for place in places if place[0].startswith("generated_")]
    return type(error).__name__, str(error), [place for place, _ in itertools.groupby(ours)]


def observe(program, code, decorate):
    """Yields all that can be seen after each call."""
    namespace = sources.load(code)
    f, result = decorate(namespace["f"]), None
    for inputs in program.calls:
        arguments, earlier, result, error = inputs.make(namespace), result, None, None
        names = namespace["f"].__code__.co_varnames
        roots = [*zip(names, arguments, strict=False), ("G at first", namespace["G"])]
        roots += [("o at first", {**vars(arguments[-2])}), ("d at first", {**arguments[-1]})]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(program.filter)
            try:
                result = f(*arguments)
            except Exception as raised:
                error = describe(raised)
        warned = [(x.category.__name__, str(x.message), x.filename, x.lineno) for x in caught]
        roots = [("result", result), *roots, ("the last call's result", earlier)]
        roots += [(name, namespace[name]) for name in ("G", "K", "KEPT")]
        yield {"error": error, **facts_about(roots, namespace["LOG"]), "warnings": warned}
        namespace["LOG"].clear()


def differing(x, y):
    """Where their bits differ. All NaNs are alike."""
    if x.dtype.kind == "c":
        return differing(x.real, y.real) | differing(x.imag, y.imag)
    if x.dtype.kind == "f":
        return ((x != y) | (np.signbit(x) != np.signbit(y))) & ~(np.isnan(x) & np.isnan(y))
    return np.not_equal(x.view("u1"), y.view("u1")) if x.dtype.kind == "b" else x != y


def warn_alike(actual, expected):
    """One that NumPy gives on a line of its own, as in `diff`, comes on the user's."""
    return len(actual) == len(expected) and all(
        x == y or (x[:2] == y[:2] and y[2].startswith(np.__path__[0]))
        for x, y in zip(actual, expected, strict=True)
    )


def difference(program, decorate, *, has_flags=True):
    """The first one, in words."""
    code = sources.register(program.source())
    try:
        runs = observe(program, code, lambda f: f), observe(program, code, decorate)
        for call, (theirs, ours) in enumerate(zip(*runs, strict=True)):
            for what, expected in theirs.items():
                actual = ours[what]  # types and lengths come before what depends on them
                if what == "warnings" and not has_flags:
                    actual, expected = (
                        [y for y in x if not is_flag(y[1:])] for x in (actual, expected)
                    )
                if isinstance(expected, np.ndarray):
                    if not (wrong := np.asarray(differing(actual, expected))).any():
                        continue
                    what += f" at {wrong.sum()} of {wrong.size}, from {np.argwhere(wrong)[0]}"
                    actual, expected = actual[wrong][:5].tolist(), expected[wrong][:5].tolist()
                elif actual == expected or (what == "warnings" and warn_alike(actual, expected)):
                    continue
                return f"call {call}: {what}\n   plain: {expected}\n    ours: {actual}"
        return None
    finally:
        linecache.cache.pop(code.co_filename, None)


def report(program, compare, found):
    """Drops the statements that the difference does not need."""
    for number in reversed(range(len(program.statements))):
        shorter = program.without(number)
        if not sources.Trial(shorter).exempt and (still := compare(shorter)):
            program, found = shorter, still
    lines = [f"{number:3} {line}" for number, line in enumerate(program.source().splitlines(), 1)]
    calls = [f"call {number}: {inputs}" for number, inputs in enumerate(program.calls)]
    return "\n".join([found, "", *lines, "", f"warnings: {program.filter}", *calls])


def check_programs(flavour, count, **options):
    decorate = partial(runnext.parallel, min_size=0, **options)
    compare = partial(difference, decorate=decorate, has_flags="device" not in options)

    # A smaller seed is no simpler a program, so `report` does the shrinking.
    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=max(1, int(count * EFFORT)), phases=[hypothesis.Phase.generate]
    )
    @hypothesis.given(st.integers(0, 2**48))
    def check(seed):
        program = sources.program(seed + (SEED << 49), flavour)
        if found := compare(program):
            title = f"sources.program({seed + (SEED << 49)}, {flavour!r})"
            raise AssertionError(f"{title}, {report(program, compare, found)}")

    check()


@pytest.mark.parametrize("flavour", sources.FLAVOURS)
def test_it_behaves_the_same(ex, flavour):
    check_programs(flavour, 80, executor=ex)


@pytest.mark.parametrize("flavour", ["control", "aliases", "everything"])
def test_it_does_so_on_a_device(flavour):
    with runnext.Executor(2, devices=[runnext.SimulatedDevice(latency=0)]) as ex:
        check_programs(flavour, 12, executor=ex, device="sim:0")


def test_most_programs_run_to_their_end():
    programs = [sources.program(seed, name) for name in sources.FLAVOURS for seed in range(4)]
    assert sum(not sources.Trial(x).failures for x in programs) > 0.6 * len(programs)
    assert sum(["pass"] in x.statements for x in programs) < 0.1 * len(programs)


def _changing_results(change):
    def decorate(f):
        def wrong(*arguments):
            if type(result := f(*arguments)) is not tuple:
                return result
            return tuple(change(x) if type(x) is np.ndarray else x for x in result)

        return wrong

    return decorate


def _nudge(x):
    if x.dtype.kind == "f" and x.flags.writeable:
        np.nextafter(x, 0, out=x)
    return x


def _a_line_lower(f):
    f.__code__ = f.__code__.replace(co_firstlineno=2)
    return f


def _without_effects(f):
    f.__globals__["note"] = lambda tag, x=None: x
    return f


WRONG = {
    "one bit": _changing_results(_nudge),
    "copies": _changing_results(lambda x: x.copy("K")),
    "no warnings": np.errstate(all="ignore"),
    "other lines": _a_line_lower,
    "no effects": _without_effects,
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_decorator_is_noticed(kind):
    programs = (sources.program(seed, "everything") for seed in range(100))
    assert any(difference(program, WRONG[kind]) for program in programs)
