"""Running a region's program on the native engine, and giving its floating-point warnings.

A floating-point error may have to become an exception. A region that only makes new arrays is then
dropped, and Python runs its statements to raise it. A write cannot be taken back, so a region that
writes does not start at all if any such error could raise; its plan checks that.
"""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from runnext.backends.host import Compiled
from runnext.backends.native import kernels
from runnext.core.lowlevel import Job, run_job
from runnext.graph.ir import DType
from runnext.graph.program import Program
from runnext.ops.float_errors import KINDS, own_errstate
from runnext.regions.options import ParallelOptions
from runnext.tensor.call_site import user_frame
from runnext.tensor.issue_info import cannot_raise, current_errstate

# A shorter program runs on its caller alone. A job takes about 10 µs to start, and would leave the
# data in another core's cache.
_SERIAL_NANOSECONDS = 50_000


class Refused(Exception):
    """Nothing has been changed, and Python is to run the statements itself."""


class Launcher:
    def __init__(
        self,
        program: Program,
        options: ParallelOptions,
        file: str,
        lines: Sequence[int],
        *,
        writes: bool,
    ) -> None:
        self._compiled = compiled = Compiled(program, True)
        assert compiled.native is not None
        self._code = compiled.native
        self._is_serial = self._code.nanoseconds < _SERIAL_NANOSECONDS
        self._after = compiled.schedule.after
        self._options, self._file, self._lines, self._writes = options, file, lines, writes

    def run(self, blocks: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
        """`blocks` are the program's inputs, its results and its scratch memory, in that order."""
        code, addresses = self._code, kernels.addresses_of(*blocks)
        code.count_run()
        if self._is_serial:
            flags = kernels.run_serially(code.template, addresses, scalars, convert)
        else:
            run, stages = kernels.bind(code.template, addresses, scalars, convert)
            job = Job([*zip(stages, code.tiles, self._after)], False, blocks)  # noqa: B905
            scheduler = self._options.executor._scheduler
            try:
                if (tracer := scheduler.tracer) is None:
                    run_job(scheduler, job)
                else:
                    tracer.call("region", run_job, scheduler, job)
            except BaseException:
                # Ctrl-C leaves no array half written, and no worker at work on one.
                if not self._writes:
                    job.cancel()
                with suppress(Exception):
                    run_job(scheduler, job)
                raise
            flags = kernels.flags_of(run)
        if flags:
            self._report(flags)

    def _report(self, flags: bytes) -> None:
        messages = _messages_for(self._compiled.named(self._code.errors(flags)))
        if messages and not self._writes and not cannot_raise():
            raise Refused
        for origin, message in messages:
            _warn(message, self._file, self._lines[origin])


@own_errstate
def convert(value: Any, dtype: DType) -> Any:
    """Convert a scalar operand, or refuse it if it does not fit or is a long integer that rounds.

    NumPy's functions differ on those, so only the original statement gives the right result.
    """
    if type(value) is dtype.type:
        return value
    if dtype.kind in "fc" and type(value) is int and abs(value) > 2**53:
        raise Refused
    try:
        with np.errstate(all="raise"):
            return dtype.type(value)
    except ArithmeticError:
        raise Refused from None


def _messages_for(errors: Iterable[tuple[int, str, int]]) -> list[tuple[int, str]]:
    """From ops' numbers, names and flags: each message that is due, with its op's number."""
    errstate, _ = current_errstate()
    found: dict[tuple[int, str], int] = {}
    for origin, function, flags in errors:
        found[origin, function] = found.get((origin, function), 0) | flags
    return [
        (origin, f"{text} encountered in {function}")
        for (origin, function), flags in sorted(found.items(), key=lambda item: item[0][0])
        for bit, (text, setting) in KINDS.items()
        if flags & bit and errstate[setting] != "ignore"
    ]


def _warn(message: str, file: str, line: int) -> None:
    """As if NumPy had warned on that line of the user's function."""
    names = user_frame(1).f_globals
    module, registry = (
        names.get("__name__", "<string>"),
        names.setdefault("__warningregistry__", {}),
    )
    warnings.warn_explicit(message, RuntimeWarning, file, line, module, registry)
