"""Which ops of fused graphs an access may follow without being seen to wait for them.

runnext forgets work that has ended, so work that it orders later has nothing to wait for. An op, or
a task that declares its memory, therefore has an *assumed* clock: all that had happened when it was
issued, or when the last of its inputs ended. Order within that clock is taken on trust. Beyond it
only a wait counts, so a missing wait is a race, whichever of the two accesses comes first.
"""

from collections.abc import Iterable

from runnext.memory.layout import Array
from runnext.race.actors import Actor
from runnext.race.simulation.schedule import Simulation


def record(simulation: Simulation, future: object) -> None:
    """Call it when the future is submitted, and again when it ends."""
    simulation.detector.publish(future, simulation.detector.finished, "assumed")


def clock_from(simulation: Simulation, futures: Iterable[object]) -> int:
    assumed = 0
    for future in futures:
        assumed |= simulation.detector.published(future, "assumed")
    return assumed


def note_op(simulation: Simulation, op: Actor) -> None:
    """Call it once the op has made its accesses."""
    simulation.detector.publish(simulation, op.segment, "ops")


def follow_ops(simulation: Simulation, actor: Actor, assumed: int) -> None:
    """Order `actor` after those ops' own accesses, but not after all that came before them."""
    simulation.detector.acquire(actor, assumed & simulation.detector.published(simulation, "ops"))


def follow_declared(
    simulation: Simulation, op: Actor, array: Array, writes: bool, assumed: int
) -> None:
    for accesses in simulation.detector.memories.lists_over(array):
        earlier = accesses.after_writes | (accesses.after_reads if writes else 0)
        simulation.detector.acquire(op, assumed & earlier)
