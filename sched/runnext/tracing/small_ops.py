"""Finding the lines whose tensor ops cost more to issue than to run.

It goes by counts, sizes and the op table, never by a clock, so each run gets the same advice.
"""

from collections import Counter
from collections.abc import Iterable
from math import inf

from runnext.core.lowlevel import Share, SourceLine
from runnext.ops.costs import ARITHMETIC_SECONDS

_DISPATCH_SECONDS = 10e-6  # about what Python takes to issue an op
_FEWEST_OPS = 1000  # with fewer, all their dispatch is over in a moment
_SECONDS_A_BYTE = ARITHMETIC_SECONDS / 8  # of the result of work that has no estimate


def small_ops(shares: Iterable[Share]) -> dict[SourceLine, int]:
    """Their number by line, the most first. Empty unless issuing them outweighs the other work."""
    counts, other_seconds = Counter[SourceLine](), 0.0
    for share in shares:
        if share.estimate in (0, inf):  # it is no op, or the shapes were not known
            other_seconds += share.nbytes * _SECONDS_A_BYTE
        elif share.estimate <= _DISPATCH_SECONDS:
            counts[share.place] += share.calls
        else:
            other_seconds += share.estimate * share.calls
    total = counts.total()
    matters = total >= _FEWEST_OPS and total * _DISPATCH_SECONDS > other_seconds
    return dict(counts.most_common()) if matters else {}
