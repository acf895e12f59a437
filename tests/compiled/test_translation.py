"""A compiled method does what its source does. Each test runs on both."""

import re
import shutil
import sys
import sysconfig
import threading
import weakref
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from compiled import sample
from compiled.sample import Box
from runnext_compiled.build import compile_into
from runnext_compiled.loader import functions_in
from runnext_compiled.methods import methods_in
from runnext_compiled.sources import BINARY_PATTERN

NAMES = [name for name in vars(Box) if callable(vars(Box)[name])]

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    if not shutil.which((sysconfig.get_config_var("CC") or "cl").split()[0]):
        pytest.skip("no C compiler")
    binary = tmp_path_factory.mktemp("compiled") / BINARY_PATTERN.replace("*", "sample")
    source = Path(sample.__file__).read_text("utf-8")
    compile_into(binary, [*methods_in(sample.__name__, source, {"Box": NAMES})])
    return functions_in(binary)


@pytest.fixture(params=["source", "compiled"])
def box(request, monkeypatch):
    if request.param == "compiled":
        for name, function in zip(NAMES, request.getfixturevalue("functions"), strict=True):
            monkeypatch.setattr(Box, name, function)
    return filled(Box)


def filled(kind, left=1, right=2):
    made = kind()
    made.left, made.right = left, right
    return made


def often(call, *args):
    """A site learns on its first runs, and goes by its memory afterwards."""
    first, *later = [call(*args) for _ in range(4)]
    assert later == [first] * 3
    return first


def test_an_unset_slot_raises_and_takes_any_value(box):
    assert often(box.get) == 1
    del box.left
    with pytest.raises(AttributeError, match="left"):
        box.get()
    box.put("annotations are not enforced")
    assert box.left == "annotations are not enforced"


def test_one_site_serves_many_classes_with_the_slot_in_different_places(box):
    slots = [(*(f"a{index}" for index in range(count)), "left") for count in range(20)]
    others = [type("Other", (), {"__slots__": names})() for names in slots]
    others += [type("Loose", (), {})(), threading.local()]
    for turn in range(3):
        for index, other in enumerate(others):
            Box.put(other, (turn, index))
        assert [*map(Box.get, others)] == [other.left for other in others]
        assert [other.left for other in others] == [(turn, x) for x in range(len(others))]


def test_a_property_put_on_a_base_later_takes_over(box, monkeypatch):
    child, written = filled(type("Child", (Box,), {})), []
    often(child.put, 5)
    assert often(child.get) == 5
    with monkeypatch.context() as patch:
        patch.setattr(Box, "left", property(lambda _: "read", lambda _, x: written.append(x)))
        assert often(child.get) == "read"
        often(child.put, 6)
    assert (often(child.get), written) == (5, [6] * 4)


@pytest.mark.parametrize("members", [{"left": 7}, {"__getattribute__": lambda self, name: 7}])
def test_a_subclass_can_hide_a_slot(box, members):
    assert often(Box.get, type("Child", (Box,), members)()) == 7


def test_a_subclass_can_refuse_writes(box):
    child = type("Child", (Box,), {"__setattr__": lambda *args: None})()
    often(child.put, 1)
    assert not hasattr(child, "left")


def test_another_class_s_slot_is_refused(box):
    thief = type("Thief", (), {"__slots__": (), "left": Box.left})()
    for _ in range(4):
        with pytest.raises(TypeError, match="doesn't apply"):
            Box.put(thief, 1)


def test_assignments_keep_their_order(box):
    box.swap()
    assert (box.left, box.right) == (2, 1)
    box.right = following = Box()
    assert box.advance() is following.left is following
    box.left = items = [1]
    box.add_to([box], [2])
    assert (box.left is items, items) == (True, [1, 2])


def test_no_reference_is_kept_or_lost(box):
    value = type("Value", (), {})()
    before = sys.getrefcount(value)
    for _ in range(10):
        box.put(value)
        box.swap()
        box.swap()
        box.get()
        box.pop_from([value])
        box.spread("{}", [value])
        box.judge(value)
    box.put(None)
    assert sys.getrefcount(value) == before
    box.put(value)
    watcher, value = weakref.ref(value), None
    box.put(None)
    assert watcher() is None


def test_calls_fill_in_defaults_and_find_overrides_and_patches(box, monkeypatch):
    assert often(box.ask, box) == ((1, 2, 3), (1, 4, 5))
    child = type("Child", (Box,), {"describe": lambda *args, **kwargs: kwargs})()
    assert often(box.ask, child) == ({}, {"second": 4, "third": 5})
    with pytest.raises(TypeError, match="multiple values"):
        box.ask_wrongly()
    monkeypatch.setattr(Box, "describe", lambda *args, **kwargs: len(args))
    assert often(box.ask, box) == (2, 2)


def test_built_in_members_go_by_the_exact_type(box):
    own = type("Own", (list,), {"pop": lambda self: "own"})
    for _ in range(3):
        assert [box.pop_from(kind([1])) for kind in (list, deque, set, own)] == [1, 1, 1, "own"]
        assert [*map(box.real_part, (1.5, 2, True, 3 + 4j))] == [1.5, 2, 1, 3]
    with pytest.raises(IndexError):
        box.pop_from([])


def test_a_built_in_method_that_needs_its_class_is_bound(box):
    assert often(lambda: box.matcher(re.compile("a+"))("aab").group()) == "aa"


@pytest.mark.parametrize("rest", [(), ["a"], range(1000)])
def test_arguments_are_spread(box, rest):
    pattern = "{} " * (1 + len(rest))
    assert often(box.spread, pattern, rest) == pattern.format("first", *rest)
    with pytest.raises(TypeError, match="iterable"):
        box.spread(pattern, None)


def test_truth(box):
    box.left = ()
    for value in ([], [0], (), (0,), deque(), deque([0]), None, 0, 1, "", True, False):
        assert box.judge(value) == ("yes" if value else "no")
    with pytest.raises(ValueError, match="ambiguous"):
        box.judge(np.ones(2))


def test_globals_builtins_and_the_caller(box):
    assert box.names() == ("hello", "the module's own", 5)
    assert box.caller() == "test_globals_builtins_and_the_caller"


def test_the_caller_s_keywords_are_its_own(box):
    call = partial(box.spoil, kept=1)
    call()
    assert call.keywords == {"kept": 1}


def test_a_slot_can_be_read_while_another_thread_replaces_its_value(box, eager_switching):
    def replace():
        for number in range(100_000):
            box.put([number] * 2)

    box.put([0, 0])
    writers = [threading.Thread(target=replace) for _ in range(2)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        first, second = box.get()
        assert first == second
    assert box.left == [99_999] * 2


@pytest.mark.parametrize(
    "text",
    [
        "def f(self): return lambda: 1",
        "def f(self): return super().f()",
        "def f(self): yield",
        "def f(self): return self.__hidden",
        "def f(self, x=[]): pass",
        "def f(self): return sys._getframe(2)",
        "@property\n def f(self): pass",
    ],
)
def test_what_would_change_its_meaning_is_refused(text):
    with pytest.raises(SyntaxError, match=r"A\.f is compiled, and cannot have"):
        [*methods_in("module", f"class A:\n {text}", {"A": ["f"]})]
