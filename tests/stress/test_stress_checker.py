"""Rounds in this process: they pass on the scheduler as it is, and fail on each planted bug."""

import random
import re
from collections import Counter

import numpy as np
import pytest

import runnext
from rigs import open_rig
from runnext.core.future import Future
from runnext.core.group import Group
from runnext.core.scope import Scope
from runnext.core.task import Task
from runnext.memory.region_tracker import RegionTracker
from runnext.tensor.runtime import hazards
from runnext_devices.simulated.pool import MemoryPool
from runnext_devices.simulated.timeline import Stream, Timeline
from runnext_devices.streams.context import DeviceContext
from runnext_stress.stress import fused_graphs, task_graphs, task_model, task_runs, tensor_graphs
from runnext_stress.stress.rounds import play
from runnext_stress.stress.settings import Fault, Mode, Round, parse_faults
from runnext_stress.stress.task_graphs import Access, Node
from support import fail, workers_held

EVERYTHING = (slice(None), slice(None))


def finds(pattern, faults="none", **settings):
    plans = (Round(seed, 600, faults=parse_faults(faults), **settings) for seed in range(8))
    return any(re.search(pattern, line) for plan in plans for line in play(plan).problems)


def ran(nodes):
    grid, record = task_graphs.new_grid(), task_runs.Record()
    with runnext.Executor(2) as executor:
        task_runs.run(executor, nodes, grid, record)
    return nodes, grid, record


def held_back(nodes):
    """The problems of a graph that is submitted whole before any of it starts."""
    grid, record = task_graphs.new_grid(), task_runs.Record()
    with runnext.Executor(1) as executor, workers_held(executor):
        task_runs._Tasks(executor, record).submit_all(executor, nodes, grid)
    return task_model.check(nodes, grid, record)


def test_every_kind_of_fault_occurs_and_is_borne(caplog):
    results = [play(Round(seed, 800, faults=frozenset(Fault))) for seed in range(10)]
    assert [result.problems for result in results] == [[]] * 10
    assert set(sum((Counter(result.faults) for result in results), Counter())) == set(Fault)
    assert not caplog.records


def test_graphs_have_groups_and_declared_access():
    nodes = list(task_graphs.walk(task_graphs.generate(random.Random(0), 2000)))
    assert {node.access.to_write for node in nodes if node.access} == {True, False}
    assert {node.wait == "await" for node in nodes if node.grouped} == {True, False}


@pytest.mark.parametrize("step", fused_graphs.STEPS)
def test_each_fused_step_is_exact_and_keeps_its_dtype(ex, step):
    for dtype in ("float32", "int32"):
        a, b = np.random.default_rng(0).integers(0, 256, (2, 401, 401)).astype(dtype)
        result = step(a.copy(), b, 400)
        assert result.dtype == dtype
        assert np.array_equal(result, step(a.astype(int), b.astype(int), 400).astype(np.uint8))
        assert (
            fused_graphs.check(ex, fused_graphs.Program(67, dtype, 0, ((step, 0, 1, 0, 5),))) == []
        )


@pytest.mark.parametrize("mode", [Mode.THREADS, Mode.SHUFFLE])
def test_one_wrong_element_in_a_fused_graph(monkeypatch, mode):
    def wrong_on_tensors(a, b, k):
        a[k, k] = isinstance(a, runnext.Tensor)
        return a

    monkeypatch.setattr(fused_graphs, "STEPS", [wrong_on_tensors])
    assert finds("fused graph differs", mode=mode)


def test_a_round_on_a_card(monkeypatch):
    with open_rig("mock-cupy", monkeypatch):
        result = play(Round(0, 1000, device="cuda:1"))
    assert result.problems == []
    assert result.devices["cuda:1"]["launches"]


def test_a_task_that_runs_twice():
    nodes, grid, record = ran([Node(0)])
    record.started.append(0)
    assert task_model.check(nodes, grid, record) == ["task 0 ran 2 times instead of once"]


def test_a_lost_task():
    nodes, grid, record = ran([Node(0, children=(Node(1),))])
    record.started.remove(1)
    record.futures[1] = runnext.Future()
    problems = task_model.check(nodes, grid, record)
    assert problems == ["task 1 ran 0 times instead of once", "task 1 was lost"]


def test_a_cancel_that_claims_success_and_does_nothing(monkeypatch):
    monkeypatch.setattr(Future, "cancel", lambda self: True)
    assert held_back([Node(0, cancel_after=0)]) == [
        "task 0 ran once instead of never, and was cancelled",
        "task 0 ended with a value instead of cancellation",
    ]


def test_a_cancel_that_claims_failure_and_cancels(monkeypatch):
    cancel = Future.cancel
    monkeypatch.setattr(Future, "cancel", lambda self: cancel(self) and False)
    problems = held_back([Node(0, cancel_after=0)])
    assert "task 0 ended with cancellation instead of a value" in problems


def test_the_error_of_the_wrong_input(monkeypatch):
    take_inputs = Task._take_inputs

    def last_first(task):
        task._inputs = task._inputs[::-1]
        return take_inputs(task)

    monkeypatch.setattr(Task, "_take_inputs", last_first)
    problems = held_back([Node(0, raises=True), Node(1, raises=True), Node(2, inputs=(0, 1))])
    assert problems == ["task 2 ended with the error of task 1 instead of the error of task 0"]


def test_swapped_arguments(monkeypatch):
    take_inputs = Task._take_inputs

    def swapping(task):
        succeeded = take_inputs(task)
        task._args = (*task._args[:1], *reversed(task._args[1:]))
        return succeeded

    monkeypatch.setattr(Task, "_take_inputs", swapping)
    assert finds("gave a wrong result", "all")


def test_a_group_that_ignores_cancel(monkeypatch):
    monkeypatch.setattr(Group, "cancel", lambda self: None)
    # Later rounds have jobs that only a cancellation ends.
    assert finds("ran once instead of never", "cancellations", version=2)


def test_a_group_that_drops_errors(monkeypatch):
    monkeypatch.setattr(Scope, "_on_done", lambda self, member: self._members.pop(member, None))
    assert finds(
        r"group of task \d+ raised the errors of tasks \[\], not of \[\d", "errors", version=2
    )


def test_a_task_told_to_stop_outside_any_cancelled_group():
    nodes, grid, record = ran([Node(0)])
    record.stopped.add(0)
    assert "task 0 was told to stop for no reason" in task_model.check(nodes, grid, record)


def test_declared_writes_out_of_order(monkeypatch):
    monkeypatch.setattr(RegionTracker, "conflicts", lambda *args: ([], []))
    write, late = Access(EVERYTHING, to_write=True), runnext.Future()
    nodes = [Node(0), Node(1, inputs=(0,), access=write), Node(2, access=write)]
    grid, record = task_graphs.new_grid(), task_runs.Record({0: late}, started=[0])
    with runnext.Executor(1) as executor:
        _, overtaker = task_runs._Tasks(executor, record).submit_all(executor, nodes[1:], grid)
        overtaker.result()
        late.set_result(task_graphs.conclude(nodes[0], [], []))
    assert task_model.check(nodes, grid, record) == [
        "task 1 gave a wrong result",
        "task 2 gave a wrong result",
        "declared writes left the wrong values in memory",
    ]


def test_tensor_writes_that_overtake_readers(monkeypatch):
    enter = hazards.enter
    monkeypatch.setattr(hazards, "enter", lambda work, read, *rest: enter(work, [], *rest))
    assert finds("differs from NumPy", workers=1)


def test_a_missing_stream_wait(monkeypatch):
    monkeypatch.setattr(Stream, "wait", lambda self, stream_event: None)
    assert finds("differs from NumPy", device="sim:0")


def test_a_device_fault_that_is_hushed_up(monkeypatch):
    def drop_the_work(timeline, reason):
        timeline._work_before_fault = None

    monkeypatch.setattr(Timeline, "_break", drop_the_work)
    assert finds("differs from NumPy", "device")


def test_a_device_that_fails_by_itself(monkeypatch):
    def failing(context, job, service_thread=DeviceContext.service_thread):
        context.retire(RuntimeError("planted"))
        return service_thread(context, job)

    monkeypatch.setattr(DeviceContext, "service_thread", failing)
    assert finds("no fault was injected", device="sim:0")


def test_a_device_that_overfills(monkeypatch):
    monkeypatch.setattr(MemoryPool, "__init__", _with_endless_memory(MemoryPool.__init__))
    monkeypatch.setattr(runnext.SimulatedDevice, "_capacity", lambda self: 8192)
    assert finds("larger than the device's memory did not fail", "memory")


def _with_endless_memory(initialize):
    return lambda pool, platform, capacity: initialize(pool, platform, 1 << 40)


def test_an_error_that_nobody_injected(monkeypatch):
    monkeypatch.setattr(task_runs, "conclude", lambda *args: fail(ValueError("planted")))
    assert held_back([Node(0)]) == ["task 0 raised ValueError('planted')"]


def test_the_checker_reads_a_write_that_no_result_depends_on(monkeypatch):
    transpose, write = tensor_graphs.STEPS[6], tensor_graphs._write_through_reshape
    program = tensor_graphs.Program(3, 0, ((transpose, 0, 0, 0), (write, 4, 0, 1)))
    shapes, numpy = [], runnext.Tensor.numpy
    monkeypatch.setattr(runnext.Tensor, "numpy", lambda x: (shapes.append(x.shape), numpy(x))[1])
    with runnext.Executor(2, devices=[device := runnext.SimulatedDevice()]) as executor:
        assert tensor_graphs.check(executor, program, device) == []
    assert (9,) in shapes
