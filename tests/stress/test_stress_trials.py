"""Pipelines, maps and jobs: their checks pass on the scheduler, and fail on each planted bug."""

import random
import re
from collections import deque

import pytest

import runnext
from runnext.core import batch, select
from runnext.core.channel import Channel
from runnext.core.deadline import Deadline
from runnext.core.limit import _Room
from runnext.core.scope import Scope
from runnext.core.wait_queue import QueuedCase
from runnext_devices.sync.timers import TimerHeap
from runnext_stress.stress import channel_graphs, channel_model, trials
from runnext_stress.stress.channel_graphs import Pipeline, Stage
from runnext_stress.stress.channel_model import Operation
from runnext_stress.stress.channel_runs import PipelineTrial
from runnext_stress.stress.job_graphs import Jobs, JobsTrial, LimitedJob
from runnext_stress.stress.map_graphs import Map, MapTrial
from runnext_stress.stress.rounds import play
from runnext_stress.stress.settings import Fault, Mode, Round
from runnext_stress.stress.trial import Payload

TRIALS = {Pipeline: PipelineTrial, Map: MapTrial, Jobs: JobsTrial}


def problems(program, **options):
    """With `race=`, the schedule is the same each time."""
    with runnext.Executor(2, **options) as executor:
        trial = TRIALS[type(program)](executor, program)
        trial.play()
    return "\n".join(trials.check(executor, [trial]))


def stream(capacity, values=20, **sink):
    return Pipeline(
        [capacity], [Stage(0, outputs=[0], values=values), Stage(1, inputs=[0], **sink)]
    )


def wrap(monkeypatch, owner, name, wrapper):
    usual = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: wrapper(usual, *args))


@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ("s1 r1 s2 c r2 r", None),
        ("s1 c r", "value 1 was lost"),
        ("s1 r1 r1 c r", "value 1 was doubled"),
        ("r1 c r", "value 1 was received, though no send of it succeeded"),
        ("s1 s2 r2 r1 c r", "value 2 overtook value 1"),
        ("s1 s2 s3 r1 r2 r3 c r", "it held 3 values, with a capacity of 2"),
        ("s c r", "it was found closed before anyone closed it"),
        ("c s1 r1 r", "it took a value after it was closed"),
        ("s1 c r r1", "a receive found it closed while it still held a value"),
    ],
)
def test_histories_in_which_no_operations_overlap(history, problem):
    kinds = {"s": "send", "r": "receive", "c": "close"}
    operations = [
        Operation(kinds[word[0]], int(word[1]) if word[1:] else None, 2 * index, 2 * index + 1)
        for index, word in enumerate(history.split())
    ]
    assert [*channel_model.check(operations, 2)] == [problem] * bool(problem)


def test_sends_that_overlap_may_take_effect_in_either_order():
    sends = [Operation("send", 1, 0, 2), Operation("send", 2, 1, 3)]
    receives = [Operation("receive", 2, 4, 5), Operation("receive", 1, 6, 7)]
    assert [*channel_model.check(sends + receives, 2)] == []


def test_pipelines_have_every_host_shape_and_fault():
    rng, plan = random.Random(0), Round(0, faults=frozenset(Fault))
    pipelines = [channel_graphs.generate(rng, plan) for _ in range(40)]
    stages = [stage for pipeline in pipelines for stage in pipeline.stages]
    assert {x.host for x in stages} == {"plain", "async", "thread", "asyncio"}
    assert {x.fault for x in stages} == {None, Fault.ERRORS, Fault.CANCELLATIONS, Fault.CLOSES}
    assert any(len(x.inputs) > 1 and len(x.outputs) > 1 and x.window > 1 for x in stages)
    assert {0, 1, 64} < {capacity for pipeline in pipelines for capacity in pipeline.capacities}


def test_a_round_reaches_every_mechanism_and_a_shuffled_one_batches_nothing():
    results = [play(Round(seed, 600)) for seed in (1, 2)]
    assert [result.problems for result in results] == [[], []]
    assert all(any(result.counts[name] for result in results) for name in trials.MECHANISMS)
    for mode in (Mode.SHUFFLE, Mode.RACE):
        counts = play(Round(1, 100, mode=mode)).counts
        assert counts["map_calls"] > counts["batched_calls"] == 0


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_rounds_have_none(version):
    counts = play(Round(1, 40, version=version)).counts
    assert not any(counts[name] for name in trials.MECHANISMS)


def test_a_problem_fails_the_round(monkeypatch):
    def drop_payloads(usual, channel, value):
        return None if isinstance(value, Payload) else usual(channel, value)

    wrap(monkeypatch, Channel, "_try_send", drop_payloads)
    result = play(Round(0, 40))
    assert result.verdict == "wrong"
    assert re.match(r"pipeline 0: channel \d+: value \d+ was lost", result.problems[0])


def test_a_buffer_that_is_a_stack(monkeypatch):
    class Stack(deque):
        append = deque.appendleft

    monkeypatch.setattr(Channel, "_make_buffer", lambda self: setattr(self, "_buffer", Stack()))
    assert "overtook" in problems(Pipeline([5], [Stage(0, outputs=[0], values=5)]))


def test_a_buffer_with_a_place_too_many(monkeypatch):
    wrap(monkeypatch, Channel, "__init__", lambda usual, self, size=0: usual(self, size + 1))
    assert "held 3 values" in problems(Pipeline([2], [Stage(0, outputs=[0], values=3)]))


def test_a_select_that_fires_two_cases(monkeypatch):
    monkeypatch.setattr(select, "attempt", lambda cases: [x for x in cases if x.attempt()].pop())
    source = Stage(0, outputs=[0, 1], values=1)
    assert "no send of it succeeded" in problems(Pipeline([1, 1], [source]))


def test_a_select_that_chooses_a_case_that_is_not_ready(monkeypatch):
    monkeypatch.setattr(runnext, "select", lambda *cases, timeout: (len(cases) - 1, None))
    assert "was not ready" in problems(stream(0, extra="silent"))


def test_a_send_that_times_out_and_delivers(monkeypatch):
    def send(usual, channel, value, timeout):
        usual(channel, value)
        if timeout is not None:
            raise TimeoutError

    wrap(monkeypatch, Channel, "send", send)
    source = Stage(0, outputs=[0], values=1, patience=0)
    assert "no send of it succeeded" in problems(Pipeline([2], [source]))


def test_a_channel_that_ignores_cancellation(monkeypatch):
    source = Stage(0, outputs=[0], values=3, fault=Fault.CANCELLATIONS)
    pipeline = Pipeline([5], [source], grouped=True)
    assert problems(pipeline) == ""
    monkeypatch.setattr("runnext.core.channel.cancellation_point", lambda: None)
    assert "went on in a cancelled group" in problems(pipeline)


def test_a_case_that_stays_queued(monkeypatch):
    monkeypatch.setattr(QueuedCase, "leave", lambda self: None)
    assert "still queued" in problems(stream(0, extra="silent"), race=1)


def test_a_value_that_is_kept(monkeypatch):
    kept = []
    wrap(monkeypatch, Channel, "_try_send", lambda usual, *args: kept.append(args) or usual(*args))
    assert "20 values are still in memory" in problems(stream(1))


def test_a_group_that_is_kept(monkeypatch):
    monkeypatch.setattr(Scope, "close", lambda self: setattr(self, "closed", True))
    assert "still holds 1 groups" in problems(Jobs([LimitedJob(0)], limit=1))


def test_a_batch_that_runs_calls_twice(monkeypatch):
    def twice(usual, carrier, each, fn):
        return usual(carrier, each, lambda number: (fn(number), fn(number))[1])

    wrap(monkeypatch, batch.Carrier, "_run_stretch", twice)
    assert "ran 2 times" in problems(Map(100))


def test_a_batch_that_reverses_its_items(monkeypatch):
    def reverse(usual, self, scheduler, cost, items, *rest):
        usual(self, scheduler, cost, items[::-1], *rest)

    wrap(monkeypatch, batch.Batch, "__init__", reverse)
    assert "in order" in problems(Map(100))


def test_a_stretch_that_shares_a_context(monkeypatch):
    def once(usual):
        context = usual()()
        return lambda: context

    wrap(monkeypatch, batch, "context_copier", once)
    monkeypatch.setattr(batch, "STRETCH_SECONDS", 1e3)
    assert "no context of its own" in problems(Map(1000))


def test_a_map_that_swallows_an_error(monkeypatch):
    monkeypatch.setattr(MapTrial, "_inject", lambda self, number: None)
    found = problems(Map(100, grouped=True, fault=Fault.ERRORS, fault_at=7))
    assert "ended with success after 100 of 100" in found
    assert "the group raised []" in found


def test_a_limit_that_lets_one_more_in(monkeypatch):
    jobs = Jobs([LimitedJob(number, "timer") for number in range(4)], limit=2)
    assert problems(jobs, race=1) == ""
    monkeypatch.setattr(_Room, "is_ready", lambda self: len(self.limit._holders) <= self.limit.size)
    assert "3 jobs were unfinished, with a limit of 2" in problems(jobs, race=1)


@pytest.mark.parametrize(
    ("job", "problem"),
    [
        (LimitedJob(0, "timer"), "a timer rang early"),
        (LimitedJob(0, "hang", timeout=100), "timed out early"),
    ],
)
def test_alarms_that_ring_early(monkeypatch, job, problem):
    wrap(monkeypatch, TimerHeap, "add", lambda usual, heap, due, alarm: usual(heap, 0, alarm))
    assert problem in problems(Jobs([job]), race=1)


def test_a_timeout_that_looks_like_a_cancellation(monkeypatch):
    jobs = Jobs([LimitedJob(0, "hang", timeout=1)])
    assert problems(jobs, race=1) == ""
    wrap(monkeypatch, Deadline, "error_for", lambda usual, *args: None)
    assert "job 0 ended with cancellation for no reason" in problems(jobs, race=1)
