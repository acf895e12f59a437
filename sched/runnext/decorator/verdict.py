"""Whether a function's later calls are better off going straight to NumPy.

It follows from counts and the op table, so a busy machine does not sway it.
"""

from typing import NamedTuple

from runnext.decorator.journal import DIRECT, FOLDED, FUSED, LAUNCHED, Journal

# Seconds that we add, for the call and for each thing in it.
_CALL = 150e-6
_PASS = 200e-6
_DEFERRED_OP = 40e-6
_DIRECT_OP = 20e-6
_FOLDED_OP = 5e-6
_TENSOR = 4e-6
_LOOP_STEPS = 64


class Verdict(NamedTuple):
    """Against tensors. It was reached on a call of this size, which took this long."""

    size: int
    seconds: float
    is_loop: bool

    def covers(self, size: int) -> bool:
        return self.is_loop or size <= 2 * self.size

    def is_belied_by(self, size: int, seconds: float) -> bool:
        """A call that takes far longer has done other work, which may be worth fusing."""
        return seconds > 4 * self.seconds * max(1, size / max(1, self.size)) + 0.02

    @property
    def reason(self) -> str:
        return "its time goes on small ops" if self.is_loop else "it has too little to fuse"


def judge(journal: Journal, workers: int, size: int, seconds: float) -> Verdict | None:
    totals = journal.totals()
    deferred = totals[FUSED] + totals[LAUNCHED]
    saved = journal.table_seconds * (0.5 if workers > 1 or totals[LAUNCHED] else 0.2)
    on_small = (
        totals[FOLDED] * _FOLDED_OP + journal.small_ops * _DEFERRED_OP + journal.tensors * _TENSOR
    )
    steps = max(totals[FOLDED] + journal.small_ops, journal.tensors - deferred - totals[DIRECT])
    if steps >= _LOOP_STEPS and on_small > saved:
        return Verdict(size, seconds, is_loop=True)
    added = _CALL + journal.passes * _PASS + deferred * _DEFERRED_OP + totals[DIRECT] * _DIRECT_OP
    # Whoever names a device has weighed that up.
    if not totals[LAUNCHED] and added + on_small > saved:
        return Verdict(size, seconds, is_loop=False)
    return None
