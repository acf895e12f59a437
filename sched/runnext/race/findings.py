"""What can go wrong in a run, and the error that reports it."""

import re
import traceback
from dataclasses import dataclass
from enum import Enum
from typing import Any

from runnext.core.lowlevel import DeadlockError


class RaceError(RuntimeError):
    """Race mode found a failure: a data race, a deadlock, an exception or a result that varies.

    `explore` and `replay` raise it. So does an `Executor(race=seed)`, from `shutdown` or from a
    wait that can never end. The message is the whole report. Its first line says what failed, and
    the rest names the tasks and lines involved and suggests a fix. If the program raised an
    exception, that exception is the `__cause__`.

    The attribute `token` is a short string that describes the schedule. `runnext.replay(program,
    token)` runs that schedule again, in this process or in another. The error can be pickled, with
    its token.
    """

    def __init__(self, message: str = "", token: str = "") -> None:
        super().__init__(message)
        self.token = token

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self)


class FailureKind(Enum):
    """Tokens hold a hash of these values, so they can never change."""

    RACE = "race"
    UNDECLARED_READ = "read"
    DEADLOCK = "deadlock"
    EXCEPTION = "exception"
    OTHER_RESULT = "result"
    STUCK = "stuck"
    NONDETERMINISM = "nondeterminism"


@dataclass(frozen=True)
class Finding:
    kind: FailureKind
    text: str
    subject: Any = ""  # tells two failures of one kind apart, alike in every process
    cause: BaseException | None = None

    @property
    def signature(self) -> tuple[str, object]:
        return self.kind.value, self.subject

    def as_error(self, token: str, *more: str) -> RaceError:
        error = RaceError("\n".join([self.text, *more]), token)
        error.__cause__ = self.cause
        return error


def raised(who: str, error: BaseException) -> Finding:
    summary = "".join(traceback.format_exception_only(error)).strip().replace("\n", "\n  ")
    summary = re.sub(" at 0x[0-9a-f]+", "", summary)  # so that a replay gives the same text
    if isinstance(error, DeadlockError):
        return Finding(FailureKind.DEADLOCK, f"deadlock: {summary}", cause=error)
    return Finding(FailureKind.EXCEPTION, f"{who} raised {summary}", type(error).__name__, error)
