"""Whether a function's later calls are better off going straight to NumPy.

It follows from counts and sizes, so neither a busy machine nor the number of workers sways it.
"""

from typing import NamedTuple

from runnext.decorator.journal import DIRECT, FOLDED, FUSED, LAUNCHED, Journal

# The share of NumPy's time that tiles save. One op's worth of each pass waits on memory regardless.
_SAVED = 0.35
_SAVED_ON_MEMORY = 0.15
# Seconds that we add, for the call and for each thing in it. Large ops leave the caches cold.
_CALL = 800e-6
_PASS = 450e-6
_DEFERRED_OP = 70e-6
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


def judge(journal: Journal, size: int, seconds: float) -> Verdict | None:
    totals = journal.totals()
    deferred = totals[FUSED] + totals[LAUNCHED]
    on_memory = min(journal.numpy_seconds, max(journal.passes, 1) * journal.least_moving)
    saved = _SAVED * (journal.numpy_seconds - on_memory) + _SAVED_ON_MEMORY * on_memory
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
