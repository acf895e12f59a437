"""Machine code from LLVM, which is kept clear of forks and of the process's exit."""

import atexit
import os
import weakref
from _thread import RLock
from functools import cache, partial
from typing import Any

from runnext.backends.jit.source import FUNCTION, module_text
from runnext.backends.jit.structure import Structure

_PATIENCE = 10.0  # seconds that a fork or the exit waits for one compilation

# Held while LLVM is imported or runs. A child forked then would find its locks taken for ever,
# and an exit would destroy its globals under it.
_in_llvm = RLock()
_is_closed = False  # raised at exit, and in a child that was forked without the lock
_unused: list[Any] = []  # finalizers add engines, and the compiling thread frees them


class MachineCode:
    """Owns the function at `address`."""

    def __init__(self, engine: Any) -> None:
        self.address: int = engine.get_function_address(FUNCTION)
        # To free it here would make whichever thread lets go of it wait for LLVM.
        weakref.finalize(self, _unused.append, engine).atexit = False


class Target:
    """A CPU to compile for."""

    def __init__(self, cpu: str, features: str) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._llvm = llvm
        self._new_machine = partial(target.create_target_machine, cpu, features, opt=1, jit=True)
        self._machine = self._new_machine()  # shared, as its tables are large and slow to build
        self._vector_bytes = 64 if "+avx512f" in features.split(",") else 32

    def compile(self, run: Structure) -> MachineCode:
        llvm, text = self._llvm, module_text(run, self._vector_bytes)
        # A context never frees its types and constants, so each module has its own.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple = self._machine.triple
            module.verify()  # code generation would abort the process instead
            compiled = self._machine.emit_object(module)
        # Only a whole engine can be freed, so each function has one, which only links it.
        empty = llvm.parse_assembly("")
        engine = llvm.create_mcjit_compiler(empty, self._new_machine())
        engine.remove_module(empty)
        empty.close()
        engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
        engine.finalize_object()
        code = MachineCode(engine)
        if not code.address:
            raise RuntimeError("the compiled function was not linked")
        return code


@cache
def _host() -> Target:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # not known on every system
        features = ""
    return Target(llvm.get_host_cpu_name(), features)


def compile_for_host(run: Structure) -> MachineCode | None:
    """None if LLVM may no longer be used. For one thread at a time."""
    if _is_closed:
        return None
    with _in_llvm:
        if _is_closed:
            return None
        while _unused:
            _unused.pop().close()
        return _host().compile(run)


@atexit.register
def _close() -> None:
    global _is_closed
    was_closed, _is_closed = _is_closed, True
    if not was_closed and _in_llvm.acquire(timeout=_PATIENCE):
        _in_llvm.release()


def _in_child() -> None:
    global _is_closed
    try:
        _in_llvm.release()
    except RuntimeError:
        _is_closed = True


if hasattr(os, "register_at_fork"):
    # The parent's hooks have no bytecode, so Ctrl-C cannot leave it holding the lock.
    os.register_at_fork(
        before=partial(_in_llvm.acquire, timeout=_PATIENCE),
        after_in_parent=_in_llvm.release,
        after_in_child=_in_child,
    )
