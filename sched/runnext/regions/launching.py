"""Running a region's program on the native engine, to its end."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from runnext.backends.host import Compiled
from runnext.backends.native import kernels
from runnext.core.lowlevel import Job, run_job
from runnext.graph.ir import DType
from runnext.graph.program import Program
from runnext.ops.float_errors import own_errstate
from runnext.regions.options import Options
from runnext.regions.warning import messages_for, warn
from runnext.tensor.graphs.notes import cannot_raise

_SERIAL_NANOSECONDS = 50_000  # a second thread would bring less than it costs to wake and to feed


class Refused(Exception):
    """Nothing has been changed, and Python is to run the statements itself."""


class Launcher:
    def __init__(
        self, program: Program, options: Options, file: str, lines: Sequence[int], *, writes: bool
    ) -> None:
        self._compiled = compiled = Compiled(program, True)
        assert compiled.native is not None
        self._code = compiled.native
        self._is_serial = self._code.nanoseconds < _SERIAL_NANOSECONDS
        self._after = compiled.schedule.after
        self._options, self._file, self._lines, self._writes = options, file, lines, writes

    def run(self, blocks: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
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
        messages = messages_for(self._compiled.named(self._code.errors(flags)))
        if messages and not self._writes and not cannot_raise():
            raise Refused
        for origin, message in messages:
            warn(message, self._file, self._lines[origin])


@own_errstate
def convert(value: Any, dtype: DType) -> Any:
    """NumPy's functions differ on a scalar that does not fit, and on how a long integer rounds."""
    if type(value) is dtype.type:
        return value
    if dtype.kind in "fc" and type(value) is int and abs(value) > 2**53:
        raise Refused
    try:
        with np.errstate(all="raise"):
            return dtype.type(value)
    except ArithmeticError:
        raise Refused from None
