"""Reading a region's statements with the operands of one call at hand.

Whatever is not work on arrays, such as a look-up or arithmetic on numbers, is done on the spot and
added to the guards. Work on arrays becomes steps. The result holds for every call that passes the
guards. An index that varies is applied in the guards, so that one plan serves for every row.

The function makes its stores to names and attributes after the region has run. So no write to an
array may join a region after a store that could be seen after an exception: Ctrl-C would leave the
later one done and the earlier one not.
"""

import ast
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from runnext.core.lowlevel import label_of
from runnext.regions import vocabulary
from runnext.regions.guards import Guards
from runnext.regions.lifting import TEMPORARY
from runnext.regions.statements import DEVICE_CACHE, Statement, roots_of
from runnext.regions.steps import (
    STORED,
    CannotFuse,
    Known,
    Pending,
    SliceOf,
    Traced,
    build,
    leaves,
    text_of,
)

_MAX_DEPTH = 8  # of helpers
_NO_INDEX = type(None), type(...)


class LexicalScope(NamedTuple):
    """What a region has to know of the function that it is in."""

    locals: frozenset[str]
    file: str
    body_of: Callable[[FunctionType], list[ast.stmt] | None]  # of a helper that may join


class Specializer:
    def __init__(
        self, run: Sequence[Statement], scope: LexicalScope, roots: tuple[Any, ...]
    ) -> None:
        self.guards = Guards(roots)
        self.traced: list[Traced] = []
        self.reason = ""  # why the next statement is left out
        self.may_write = False
        self._scope = scope
        self._roots = dict(zip(roots_of(run), self.guards.roots, strict=True))
        if cache := self._roots.get(DEVICE_CACHE):
            self.guards.lines.append(f"{DEVICE_CACHE} = {cache.name}")
        self._names: dict[str, Any] = {}
        self._helper: Known | None = None
        self._depth = 0
        self._steps: list[Pending] = []
        self._must_end = False  # after a store that may run other code, or fail
        self._writes = 0
        # Stores to attributes, keys and globals, which the function makes after the region has run.
        self._stores: dict[Any, tuple[Known | None, Any]] = {}
        is_seen = False  # whether one of those, or of the stores to locals, would outlast Ctrl-C
        for statement in run:
            self._steps, node, writes = [], statement.node, self._writes
            try:
                value, names = self._statement(node)
                if is_seen and self._writes > writes:
                    raise CannotFuse("it writes to an array, and must follow the stores before it")
            except CannotFuse as error:
                self.reason = str(error)
                break
            self.may_write = bool(self._writes)
            binds = [] if self._must_end else statement.binds
            self.traced.append(
                Traced(
                    node.lineno, self._steps, value, names, binds, statement.live, self._must_end
                )
            )
            if self._must_end or isinstance(node, ast.Return):
                break
            is_same = isinstance(node, ast.AugAssign) and self._writes > writes
            is_seen |= statement.is_seen and value is not STORED and not is_same

    def _statement(self, node: Any) -> tuple[Any, Any]:
        if isinstance(node, ast.AugAssign):
            targets, place = [node.target], self._place(node.target)
            if isinstance(node.target, ast.Subscript):
                old = self._item(*place, node.target)
            else:
                old = self._value(node.target)
            plain, in_place, _ = vocabulary.OPERATORS[type(node.op)]
            fn = in_place if self._is_array(old) else plain
            value = self._apply(fn, [old, self._value(node.value)], {}, node)
        else:
            targets, place, value = getattr(node, "targets", []), None, self._value(node.value)
        for target in targets:
            if self._store(target, value, place):
                return STORED, None
        return value, _local_names(targets[0]) if len(targets) == 1 else None

    def _place(self, target: Any) -> tuple[Any, Any]:
        """A target's owner and index. Python may evaluate them again, as it makes the store."""
        writes = self._writes
        owner = self._value(target.value) if hasattr(target, "value") else None
        index = self._value(target.slice) if isinstance(target, ast.Subscript) else None
        if self._writes > writes:
            raise CannotFuse("its target has an effect")
        return owner, index

    def _store(self, target: Any, value: Any, place: Any = None) -> bool:
        """Returns whether the region makes the store itself."""
        guards, key, (owner, index) = self.guards, None, place or self._place(target)
        if isinstance(target, ast.Name):
            self._names[target.id] = value
            if self._helper is None and target.id not in self._scope.locals:
                self._stores[target.id] = None, value
            return False
        if isinstance(target, ast.Tuple):
            parts = guards.opened(value) if type(value) is Known else value
            if type(parts) is tuple and len(parts) == len(target.elts):
                for pair in zip(target.elts, parts, strict=True):
                    self._store(*pair)
                return False
        elif isinstance(target, ast.Attribute):
            if type(owner) is not Known:
                raise CannotFuse("it sets an array's attribute")
            key = target.attr if guards.can_store(owner, target.attr) else None
        elif self._is_array(owner):
            index = guards.opened(index)
            if (part := self._part(owner, index)) is None:
                self._step(operator.setitem, [owner, index, value], {}, target)
                return True
            if self._is_array(part) and not guards.has_objects(owner):  # a view, not an element
                self._step(operator.setitem, [part, guards.literal(...), value], {}, target)
                return True
        elif any(type(x) is not Known for x in leaves((owner, index))):
            raise CannotFuse("it stores under a key that is computed from arrays")
        elif type(index) is Known and index.is_literal and type(index.value) is str:
            key = index.value if guards.type_of(owner) is dict else None
        if self._helper is not None:
            raise CannotFuse("a helper stores to an object")
        if key is None:
            self._must_end = True
        else:
            self._stores[key] = owner, value
        return False

    def _value(self, node: Any) -> Any:
        match node:
            case ast.Constant(value=value):
                return self.guards.literal(value)
            case ast.Name(id=name):
                return self._names[name] if name in self._names else self._outer(name)
            case ast.Tuple(elts=items):
                return tuple(map(self._value, items))
            case ast.Slice(lower=lower, upper=upper, step=step):
                none = ast.Constant(None)
                return SliceOf(*[self._value(x or none) for x in (lower, upper, step)])
            case ast.Attribute():
                return self._attribute(self._value(node.value), node)
            case ast.Subscript():
                return self._item(self._value(node.value), self._value(node.slice), node)
            case ast.BinOp(op=op, left=a, right=b) | ast.Compare(ops=[op], left=a, comparators=[b]):
                left, right = self._value(a), self._value(b)
                result = self._apply(vocabulary.OPERATORS[type(op)][0], [left, right], {}, node)
                if type(result) is Pending and isinstance(node, ast.BinOp):
                    result.temporaries = self._is_unnamed(a, left), self._is_unnamed(b, right)
                return result
            case ast.UnaryOp(op=op, operand=a):
                return self._apply(vocabulary.OPERATORS[type(op)][0], [self._value(a)], {}, node)
        return self._call(node)

    def _outer(self, name: str) -> Any:
        if self._helper is None:
            stored = None if name in self._scope.locals else self._stored(None, name)
            return stored or self._roots[name]
        if (stored := self._stored(None, name)) is not None:
            return stored
        guards, fn = self.guards, self._helper
        if name in fn.value.__code__.co_varnames:
            raise CannotFuse("a helper reads a local that has no value")
        table, key = guards.assign(f"{fn.name}.__globals__", fn.value.__globals__), repr(name)
        if name not in table.value:
            guards.check(f"{key} not in {table.name}")
            table = guards.assign(f"{fn.name}.__builtins__", fn.value.__builtins__)
        return guards.item(table, guards.literal(name))

    def _stored(self, owner: Known | None, key: Any) -> Any:
        """What this region has stored there, if anything. Another owner may be the same one."""
        if key not in self._stores:
            return None
        if self._stores[key][0] is not owner or (owner is None and self._helper is not None):
            raise CannotFuse(f"{key!r} may have been changed by an earlier statement")
        return self._stores[key][1]

    def _attribute(self, owner: Any, node: ast.Attribute) -> Any:
        if type(owner) is Known:
            stored = self._stored(owner, node.attr)
            return self.guards.attribute(owner, node.attr) if stored is None else stored
        if type(owner) is not Pending or node.attr not in vocabulary.VIEW_ATTRIBUTES:
            raise CannotFuse(f"it asks for {node.attr!r} of a value that is yet to be computed")
        return self._step(getattr, [owner, self.guards.literal(node.attr)], {}, node)

    def _item(self, owner: Any, key: Any, node: ast.expr) -> Any:
        guards = self.guards
        if not self._is_array(owner):
            if type(owner) is not Known or type(key) is not Known:
                raise CannotFuse("it takes a part of something that is no array")
            if self._stores and guards.type_of(owner) is dict:
                if not key.is_literal:
                    raise CannotFuse("the dict may have been changed by an earlier statement")
                if (stored := self._stored(owner, key.value)) is not None:
                    return stored
            return guards.item(owner, key)
        key = guards.opened(key)
        if (part := self._part(owner, key)) is None:
            return self._step(operator.getitem, [owner, key], {}, node)
        if self._writes and not self._is_array(part):
            raise CannotFuse("it reads one element after a write")
        return part

    def _part(self, array: Any, key: Any) -> Known | None:
        """A view or an element that the guards take, so that one plan serves for every index."""
        parts = [*leaves(key)]
        if type(array) is not Known or not all(map(self._is_index, parts)):
            return None
        top = key if type(key) is tuple else (key,)
        is_view = any(type(x) is SliceOf or getattr(x, "value", 0) is ... for x in top)
        adds_axis = any(type(x) is Known and x.value is None for x in top)
        if is_view and not adds_axis and all(x.is_literal for x in parts):
            return None  # a constant slice costs nothing as a part of the program
        if any(type(x) is tuple for x in top):
            raise CannotFuse("it indexes by a sequence")
        text, index = text_of(key, _name), build(key, _real)
        if cache := self._roots.get(DEVICE_CACHE):
            part = cache.value.index(array.value, index)
            return self.guards.assign(f"{DEVICE_CACHE}.index({array.name}, {text})", part)
        return self.guards.assign(f"{array.name}[{text}]", array.value[index])

    def _call(self, node: Any) -> Any:
        guards, func, args = self.guards, node.func, []
        fn: Any = None
        if isinstance(func, ast.Attribute):
            owner = self._value(func.value)
            if self._is_array(owner):
                if func.attr not in vocabulary.METHODS:
                    raise CannotFuse(f"it calls the method {func.attr!r}")
                fn, args = func.attr, [owner]
            elif type(owner) is Known and vocabulary.is_elementwise(owner.value):
                if func.attr not in ("outer", "reduce"):
                    raise CannotFuse(f"it calls a ufunc's {func.attr!r}")
                fn = getattr(guards.identity_of(owner), func.attr)
            else:
                callee = self._attribute(owner, func)
        else:
            callee = self._value(func)
        args += map(self._value, node.args)
        keywords = {x.arg: self._value(x.value) for x in node.keywords}
        if fn is not None:
            return self._step(fn, args, keywords, func)
        if type(callee) is not Known:
            raise CannotFuse("it calls something that is no function")
        if guards.type_of(callee) is FunctionType and not vocabulary.is_among(
            callee.value, vocabulary.FUNCTIONS
        ):
            return self._inline(callee, args, keywords)
        fn = callee.value
        if vocabulary.is_among(fn, vocabulary.FUNCTIONS) and not vocabulary.is_elementwise(fn):
            if (
                fn.__name__ in vocabulary.SUMS and not node.is_sum
            ):  # it would round otherwise unfused
                raise CannotFuse("the name has come to stand for a sum")
            return self._step(guards.identity_of(callee), args, keywords, node)
        if (
            fn is abs
            or vocabulary.is_elementwise(fn)
            or vocabulary.is_among(fn, vocabulary.SCALAR_FUNCTIONS)
        ):
            return self._apply(guards.identity_of(callee), args, keywords, node)
        raise CannotFuse(f"it calls {label_of(type(fn))}")

    def _inline(self, callee: Known, args: list[Any], keywords: dict[str, Any]) -> Any:
        guards, fn = self.guards, callee.value
        code, body = fn.__code__, self._scope.body_of(fn)
        guards.identity_of(guards.assign(f"{callee.name}.__code__", code))
        if body is None or code.co_filename != self._scope.file or self._depth == _MAX_DEPTH:
            raise CannotFuse(f"it calls {label_of(fn)}, which runs by itself")
        names = code.co_varnames[: code.co_argcount]
        given = dict(zip(names, args, strict=False)) | keywords
        if len(given) < len(names):
            defaults = guards.opened(guards.assign(f"{callee.name}.__defaults__", fn.__defaults__))
            if type(defaults) is tuple:
                given = dict(zip(names[::-1], defaults[::-1], strict=False)) | given
        by_name = names[max(len(args), code.co_posonlyargcount) :]
        if given.keys() != {*names} or len(args) > len(names) or not keywords.keys() <= {*by_name}:
            raise CannotFuse(f"the arguments do not fit {label_of(fn)}")
        outer = self._names, self._helper, self._depth
        self._names, self._helper, self._depth = given, callee, self._depth + 1
        try:
            return [self._statement(statement)[0] for statement in body][-1]
        finally:
            self._names, self._helper, self._depth = outer

    def _apply(self, fn: Any, args: list[Any], keywords: dict[str, Any], node: Any) -> Any:
        """Apply a function as a step if it has an array operand, or else in the guards."""
        guards = self.guards
        is_length = fn is len and [*map(type, args)] == [Known] and not keywords
        if is_length and guards.type_of(args[0]) in (np.ndarray, tuple, list):
            return guards.assign(f"len({args[0].name})", len(args[0].value))
        if any(map(self._is_array, leaves((*args, *keywords.values())))):
            if fn not in vocabulary.UFUNC_OF and not vocabulary.is_elementwise(fn):
                raise CannotFuse(f"it calls {label_of(fn)} on an array")
            return self._step(fn, args, keywords, node)
        kinds = [guards.type_of(x) if type(x) is Known else tuple for x in args]
        if keywords or not vocabulary.NUMBERS.issuperset(kinds):
            other = next((x for x in kinds if x not in vocabulary.NUMBERS), dict)
            is_plain = other.__module__ == "builtins"  # such a line is not worth a note
            raise CannotFuse("" if is_plain else f"an operand's type is {label_of(other)}")
        is_complex = any(issubclass(x, complex | np.complexfloating) for x in kinds)
        if (is_complex and fn in vocabulary.SCALAR_FUNCTIONS) or (
            fn is operator.invert and bool in kinds
        ):
            raise CannotFuse("Python may warn of it")
        if type(fn) is np.ufunc and getattr(np, fn.__name__, None) is not fn:
            raise CannotFuse(f"it calls {label_of(fn)} on scalars")
        value = fn(*map(_real, args))
        if all(x.is_literal for x in args) and type(value) in (int, float, complex):
            return guards.literal(value)
        if any(issubclass(x, np.generic) for x in (*kinds, type(value))):
            guards.has_numpy_scalars = True
        return guards.assign(f"{guards.constant(fn)}({', '.join(map(_name, args))})", value)

    def _step(self, fn: Any, args: list[Any], keywords: dict[str, Any], node: Any) -> Pending:
        opened = self.guards.opened
        line: Any = node.end_lineno if isinstance(node, ast.Attribute) else node.lineno
        step = Pending(fn, opened(tuple(args)), {x: opened(y) for x, y in keywords.items()}, line)
        for x in step.known:
            if not vocabulary.is_argument(x.value):
                raise CannotFuse(f"an operand's type is {label_of(type(x.value))}")
        bound = (
            step.args[2:] if fn is operator.setitem else step.args[: vocabulary.operand_count(fn)]
        )
        step.scalars = [
            x for x in bound if type(x) is Known and type(x.value) in vocabulary.NUMBERS
        ]
        has_out = type(fn) is np.ufunc and len(args) > fn.nin
        may_write = fn is operator.setitem or fn in vocabulary.IN_PLACE or "out" in keywords
        self._writes += may_write or has_out or (len(args) > 2 and fn is not np.where)
        self._steps.append(step)
        return step

    def _is_unnamed(self, node: ast.expr, value: Any) -> bool:
        """Whether, in the original function, nothing else may refer to this operand."""
        if isinstance(node, ast.Name) and not node.id.startswith(TEMPORARY):
            return False
        return type(value) is Pending or (isinstance(node, ast.Name) and value in self.guards.roots)

    def _is_array(self, value: Any) -> bool:
        if type(value) is Known:
            return self.guards.type_of(value) is np.ndarray
        return type(value) is Pending

    def _is_index(self, value: Any) -> bool:
        kind = self.guards.type_of(value) if type(value) is Known else Pending
        return kind is int or kind in _NO_INDEX or issubclass(kind, np.integer)


def _local_names(target: ast.expr) -> Any:
    if isinstance(target, ast.Tuple):
        return tuple(map(_local_names, target.elts))
    return target.id if isinstance(target, ast.Name) else None


def _name(known: Known) -> str:
    return known.name


def _real(known: Known) -> Any:
    return known.value
