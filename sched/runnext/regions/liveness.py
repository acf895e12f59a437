"""Liveness analysis: which locals anything could still read after each statement.

A region gives no memory to an array whose local is dead. In doubt, a local counts as live.
"""

import ast
from dataclasses import dataclass, replace
from typing import Any

from runnext.regions.syntax import CallNode, Role, walk

Names = frozenset[str]

_EVALUATING = frozenset({"eval", "exec", "r_", "c_"})  # these look names up, even with no call here


@dataclass(frozen=True)
class _Exits:
    """What is live wherever control could jump to."""

    always: Names  # a handler or a closure can read them at any point
    on_break: Names = frozenset()
    on_continue: Names = frozenset()


class Liveness:
    """`own` are the function's locals, all of which an unknown callee could read in its frame."""

    def __init__(self, body: list[ast.stmt], own: Names, shared: Names) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.watched: dict[ast.stmt, Names] = {}  # those that are live even if it raises
        self._own = own
        self._reads: dict[ast.AST, Names] = {}
        self._block(body, shared, _Exits(shared))

    def _block(self, body: list[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(body):
            live |= exits.always
            self.after[statement], self.watched[statement] = live, exits.always
            live = self._before(statement, live, exits)
        return live | exits.always

    def _before(self, node: Any, live: Names, exits: _Exits) -> Names:
        match node:
            case ast.Assign(targets=targets):
                parts = [y for x in targets for y in getattr(x, "elts", [x])]
                return live - {x.id for x in parts if type(x) is ast.Name} | self._read_by(node)
            case ast.Return():
                self.after[node] = exits.always
                return self._read_by(node)
            case ast.Break():
                return exits.on_break
            case ast.Continue():
                return exits.on_continue
            case ast.If():
                taken, other = (self._block(x, live, exits) for x in (node.body, node.orelse))
                return self._read_by(node.test) | taken | other
            case ast.For() | ast.While():
                heads = [node.test] if isinstance(node, ast.While) else [node.iter, node.target]
                top = self._block(node.orelse, live, exits).union(*map(self._read_by, heads))
                while True:
                    body = self._block(node.body, top, _Exits(exits.always, live, top))
                    if body <= top:
                        return top
                    top |= body
            case ast.With():  # whose exit may swallow an error
                guarded = replace(exits, always=exits.always | live)
                return self._block(node.body, live, guarded).union(*map(self._read_by, node.items))
            case ast.Try() | ast.TryStar():
                handled = live.union(*map(self._read_by, (*node.handlers, *node.finalbody)))
                handled |= exits.always | exits.on_break | exits.on_continue
                guarded = replace(exits, always=handled)
                for block in (*[x.body for x in node.handlers], node.finalbody):
                    self._block(block, handled, guarded)
                return self._block(node.body + node.orelse, handled, guarded)
            case ast.Match():
                cases = [self._block(x.body, live, exits) for x in node.cases]
                return live.union(self._read_by(node), *cases)
        return live | self._read_by(node)

    def _read_by(self, node: ast.AST) -> Names:
        if (names := self._reads.get(node)) is None:
            found: set[str] = set()
            for x in walk(node):
                if getattr(x, "id", None) in _EVALUATING or getattr(x, "attr", None) in _EVALUATING:
                    found |= self._own
                if type(x) is ast.Name and type(x.ctx) is ast.Load:
                    found.add(x.id)
                elif type(x) is ast.AugAssign and type(x.target) is ast.Name:
                    found.add(x.target.id)
                elif type(x) is CallNode and x.role is Role.UNKNOWN:
                    found |= self._own
            names = self._reads[node] = Names(found)
        return names
