"""Ctrl-C at the end of a loop's body must reach the `with` or `try` around the loop.

On Python 3.14, the jump back after a false condition that ends a body is compiled with no
handler, so an exception raised there skips `__exit__`, `except` and `finally`.
"""

import ast
import dis
from pathlib import Path
from types import CodeType

import runnext
import runnext_devices

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp)


def sees_ctrl_c(node):
    if not isinstance(node, ast.Try):
        return isinstance(node, ast.With | ast.AsyncWith)
    caught = [
        ast.unparse(handler.type) if handler.type else "BaseException" for handler in node.handlers
    ]
    return bool(node.finalbody) or any("BaseException" in c or "Interrupt" in c for c in caught)


def guarded_places(node, guarded=False):
    """Where each node starts that a `with` or `try` of its own function guards."""
    if guarded and hasattr(node, "lineno") and not isinstance(node, FUNCTIONS):
        yield node.lineno, node.col_offset
    guards = node.body if sees_ctrl_c(node) else []
    if isinstance(node, ast.Try) and node.finalbody:
        guards = guards + node.handlers + node.orelse
    for child in ast.iter_child_nodes(node):
        inherited = guarded and not isinstance(node, FUNCTIONS)
        yield from guarded_places(child, inherited or child in guards)


def jumps_with_no_handler(code):
    bytecode = dis.Bytecode(code)
    for step in bytecode:
        handled = any(
            entry.start <= step.offset < entry.end for entry in bytecode.exception_entries
        )
        if step.opname == "JUMP_BACKWARD" and not handled:
            yield step.positions.lineno, step.positions.col_offset
    for constant in code.co_consts:
        # Before 3.12 a comprehension is a call, and its exceptions reach the block around it.
        if isinstance(constant, CodeType) and not constant.co_name.endswith("comp>"):
            yield from jumps_with_no_handler(constant)


def test_no_loop_escapes_the_block_that_guards_it():
    escapes = []
    for package in (runnext, runnext_devices):
        for path in Path(package.__file__).parent.rglob("*.py"):
            tree = ast.parse(path.read_bytes())
            jumps = set(jumps_with_no_handler(compile(tree, path, "exec")))
            escapes += [f"{path}:{line}" for line, _ in jumps & set(guarded_places(tree))]
    assert sorted(escapes) == []
