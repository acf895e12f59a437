"""Which ops of graphs an access may follow without being seen to wait for them.

runnext forgets work that has ended, so what it orders later has nothing to wait for. The *horizon*
of an op, or of a task that declares its memory, is all that had happened when it was issued or when
the last of its inputs ended. Order within the horizon is taken on trust. Beyond it only a wait
counts, so one that is missing is a race, whichever of the two accesses comes first.
"""

from collections.abc import Iterable

from runnext.memory.layout import Array
from runnext.race.simulation.actors import Actor
from runnext.race.simulation.schedule import World


def mark(world: World, future: object) -> None:
    """It is being submitted, or has ended."""
    world.detector.publish(future, world.detector.finished, "horizon")


def of(world: World, futures: Iterable[object]) -> int:
    horizon = 0
    for future in futures:
        horizon |= world.detector.published(future, "horizon")
    return horizon


def note_op(world: World, op: Actor) -> None:
    """It has made its accesses."""
    world.detector.publish(world, op.segment, "ops")


def follow_ops(world: World, actor: Actor, horizon: int) -> None:
    """Only their own accesses, and not all that came before them."""
    world.detector.acquire(actor, horizon & world.detector.published(world, "ops"))


def follow_declared(world: World, op: Actor, array: Array, writes: bool, horizon: int) -> None:
    for tile in world.detector.memories.tiles_over(array):
        earlier = tile.after_writes | (tile.after_reads if writes else 0)
        world.detector.acquire(op, horizon & earlier)
