"""Random pipelines: layers of stages that channels join, with fan-in and fan-out."""

import random
from dataclasses import dataclass, field
from itertools import pairwise

from runnext_stress.stress.settings import Fault, Mode, Round
from runnext_stress.stress.trial import DELAYS

TASKS = ("plain", "async")
_THREADS = ("thread", "asyncio")
_CAPACITIES = (0, 0, 0, 1, 1, 2, 5, 64)
_EXTRAS = (None, None, None, "silent", "timer", "task")
_MAX_VALUES = 60  # from one source
_FAULT_RATE = 0.06


@dataclass(slots=True)
class Stage:
    """It sends a value for each that it receives. One with no inputs is a source."""

    number: int
    host: str = "plain"  # what runs it
    inputs: list[int] = field(default_factory=list)  # numbers of channels
    outputs: list[int] = field(default_factory=list)
    values: int = 0  # that it starts with
    window: int = 1  # it receives only while it holds fewer, so with 2 a select goes both ways
    extra: str | None = None  # one more case for its selects
    patience: float | None = None  # the timeout of each operation, unless that is a retry
    timeout: float | None = None  # of its task
    fault: Fault | None = None
    fault_at: int = 0  # before that operation
    victim: int = 0  # the channel that it closes


@dataclass(frozen=True)
class Pipeline:
    capacities: list[int]
    stages: list[Stage]
    grouped: bool = False  # its tasks are, but not its threads


def generate(rng: random.Random, settings: Round) -> Pipeline:
    # A thread keeps its own timing, so a round with one would not repeat in race mode.
    hosts = TASKS if settings.mode is Mode.RACE else TASKS * 3 + _THREADS
    most = min(settings.size // 20 + 1, _MAX_VALUES)
    pipeline = Pipeline([], [], grouped=rng.random() < 0.5)
    layers: list[list[Stage]] = [[] for _ in range(rng.randint(2, 4))]
    for layer in layers:
        for _ in range(rng.randint(1, 3)):
            stage = Stage(len(pipeline.stages), rng.choice(hosts), window=rng.choice((1, 1, 2, 4)))
            stage.values = rng.randint(1, most) if layer is layers[0] else 0
            stage.extra = rng.choice(_EXTRAS)
            layer.append(stage)
            pipeline.stages.append(stage)
    for senders, receivers in pairwise(layers):
        first = len(pipeline.capacities)
        pipeline.capacities.extend(rng.choices(_CAPACITIES, k=rng.choice((1, 1, 2, 3))))
        channels = range(first, len(pipeline.capacities))
        _attach(rng, channels, [stage.outputs for stage in senders])
        _attach(rng, channels, [stage.inputs for stage in receivers])
    for stage in pipeline.stages:
        _add_faults(rng, stage, settings.faults)
        stage.fault_at, stage.victim = rng.randrange(most), rng.randrange(len(pipeline.capacities))
    return pipeline


def _attach(rng: random.Random, channels: range, ends: list[list[int]]) -> None:
    """Every stage gets a channel, and every channel a stage."""
    for end in ends:
        end += rng.sample(channels, rng.randint(1, len(channels)))
    for channel in channels:
        if not any(channel in end for end in ends):
            rng.choice(ends).append(channel)


def _add_faults(rng: random.Random, stage: Stage, faults: frozenset[Fault]) -> None:
    for fault in (Fault.ERRORS, Fault.CANCELLATIONS, Fault.CLOSES):
        if fault in faults and rng.random() < _FAULT_RATE:
            stage.fault = fault
    if Fault.TIMEOUTS in faults:
        if rng.random() < 0.4:
            stage.patience = rng.choice((0, *DELAYS))
        if stage.host in TASKS and rng.random() < _FAULT_RATE:
            stage.timeout = 4 * rng.choice(DELAYS)
