"""Fused graphs under a schedule: correct programs are silent, and a missing wait is found."""

import asyncio
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import runnext
from interleaving.planting import assume, misreport, override, planted, returns, uses
from race.programs import EFFORT
from runnext import reads, writes
from runnext.tensor.graphs.on_host import HostGraph
from runnext.tensor.graphs.pending import PendingGraph
from runnext.tensor.graphs.recorder import GraphRecorder

# An op whose warning would be an error joins no graph on the host.
pytestmark = pytest.mark.filterwarnings("default::RuntimeWarning")


def explore(program, runs=30, **options):
    return runnext.explore(program, runs=runs, devices=[runnext.SimulatedDevice()], **options)


def start(tensor):
    return tensor.event


# No value of the programs on the host shows the order, so only the detector can object.


def graph_writes_after_a_task_reads(ex):
    x = ex.tensor(np.ones(4))
    ex.submit(len, reads(x))
    x += 1
    x.numpy()


def graph_reads_after_a_task_writes(ex):
    x = ex.tensor(np.ones(4))
    ex.submit(len, writes(x))
    (x * 2).numpy()


def task_writes_after_a_graph_reads(ex):
    x = ex.tensor(np.ones(4))
    doubled = x * 2
    ex.submit(len, writes(x)).result()
    doubled.numpy()


def graph_writes_after_a_graph_reads(ex):
    x = ex.tensor(np.ones(4))
    x *= 1  # so the next like it takes the quick way in
    x.event.wait()
    doubled = x * 2
    start(doubled)
    x *= 1
    x.numpy(), doubled.numpy()


def graph_reads_after_a_graph_writes(ex):
    x = ex.tensor(np.ones(4))
    x += 1
    start(x)
    (x * 2).event.wait()


def graph_writes_after_a_send(ex):
    x = ex.tensor(np.ones(4))
    sent = x.to("sim:0")
    x *= 1
    x.numpy(), sent.event.wait()


def send_after_a_graph_writes(ex):
    x = ex.tensor(np.ones(4))
    x *= 1
    x.to("sim:0").event.wait()
    x.numpy()


def device_graph_after_a_late_send(ex):
    x = ex.tensor(np.ones(4))
    ex.submit(np.copyto, writes(x), 2)
    assert float((x.to("sim:0") + 1).sum()) == 12


def device_graph_writes_after_a_graph_reads(ex):
    x, y = ex.tensor(np.ones(4), device="sim:0"), ex.tensor(np.ones(4))
    ex.submit(len, writes(y))
    total = x + y
    x += 1
    assert float(x.sum()) == float(total.sum()) == 8


class Bug(NamedTuple):
    function: object
    edits: list
    program: object
    phrases: tuple[str, ...]


def items_that_are_needed(awaited):
    return [(future, is_needed) for future, is_needed in awaited.items() if is_needed]


def depend_only_on_needs(graph, inputs, required):
    graph._depend_on(inputs[:required], required)


def depend_only_on_follows(graph, inputs, required):
    graph._depend_on(inputs[required:], 0)


def enter_only_writes(hazards, work):
    for history in hazards.written:
        history.add_write(work)


def enter_writes_as_reads(hazards, work):
    for history in hazards.written:
        history.add_read(work)


def with_nothing_awaited(found):
    return found[0], {}


NO_FOLLOWS = [override(uses("items"), items_that_are_needed)]
BUGS = {
    "a write does not follow a task": Bug(
        PendingGraph._add,
        NO_FOLLOWS,
        graph_writes_after_a_task_reads,
        ("data race", "'len'", "op 'add'"),
    ),
    "a write does not follow a send": Bug(
        PendingGraph._add,
        NO_FOLLOWS,
        graph_writes_after_a_send,
        ("data race", "a send to", "op 'multiply'"),
    ),
    "a write on a device does not follow a graph": Bug(
        PendingGraph._add,
        NO_FOLLOWS,
        device_graph_writes_after_a_graph_reads,
        ("AssertionError",),
    ),
    "sealing forgets what it follows": Bug(
        PendingGraph._seal,
        [override(uses("_depend_on"), depend_only_on_needs)],
        graph_writes_after_a_task_reads,
        ("data race", "'len'", "op 'add'"),
    ),
    "sealing forgets what it needs": Bug(
        PendingGraph._seal,
        [override(uses("_depend_on"), depend_only_on_follows)],
        graph_reads_after_a_graph_writes,
        ("data race", "op 'add'", "op 'multiply'"),
    ),
    "a waiter runs a graph too early": Bug(
        HostGraph._run_here,
        [assume(uses("_is_queued"), True)],
        graph_reads_after_a_task_writes,
        ("data race", "'len'", "op 'multiply'"),
    ),
    "a graph does not list its reads": Bug(
        PendingGraph._add,
        [override(uses("enter"), enter_only_writes)],
        task_writes_after_a_graph_reads,
        ("data race", "'len'", "op 'multiply'"),
    ),
    "a repeated write does not follow a graph": Bug(
        GraphRecorder._graph_for,
        [misreport(returns(nth=-1), with_nothing_awaited)],
        graph_writes_after_a_graph_reads,
        ("data race", "reads it", "writes it"),
    ),
    "a graph does not list its writes": Bug(
        PendingGraph._add,
        [override(uses("enter"), enter_writes_as_reads)],
        send_after_a_graph_writes,
        ("data race", "a send to", "op 'multiply'"),
    ),
    "a graph is launched before its input is sent": Bug(
        PendingGraph._is_ready_to_seal,
        [assume(uses("unfinished"), True)],
        device_graph_after_a_late_send,
        ("the program raised",),
    ),
}
PROGRAMS = {bug.program.__name__: bug.program for bug in BUGS.values()}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_graph_code_as_it_is_has_no_race(program):
    explore(program, runs=10 * EFFORT)


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_found_and_its_token_repeats_it(bug):
    with planted(bug.function, bug.edits):
        with pytest.raises(runnext.RaceError) as found:
            explore(bug.program)
        with pytest.raises(runnext.RaceError) as replayed:
            runnext.replay(bug.program, found.value.token, devices=[runnext.SimulatedDevice()])
    for phrase in bug.phrases:
        assert phrase in str(found.value)
    assert str(replayed.value).splitlines()[0] == str(found.value).splitlines()[0]


def test_a_task_can_run_between_two_ops_of_a_graph():
    seen = set()

    def program(ex):
        data = np.zeros(1)
        x = ex.tensor(data, copy=False)
        x += 1
        x += 1
        ex.submit(lambda: seen.add(data[0]))  # a read that changes no array and no result
        x.event.wait()

    explore(program, runs=60, switch="sync")
    assert seen == {0, 1, 2}


def test_an_op_does_not_come_after_whoever_starts_its_graph():
    def program(ex):
        data = np.ones(4)
        total = (ex.tensor(data, copy=False) * 2).sum()
        data[:2] = 5
        return float(total)

    with pytest.raises(runnext.RaceError, match=r"(?s)race on \[0:2\].*op 'multiply'.* reads it"):
        explore(program, runs=1)


def test_an_op_that_fails_takes_only_its_own_readers_with_it():
    def program(ex):
        x = ex.tensor(np.zeros((2, 2)))
        before, broken, after = x + 1, np.linalg.inv(x) * 2, x + 2
        with pytest.raises(np.linalg.LinAlgError):
            broken.numpy()
        return float((before + after).sum())

    assert explore(program, runs=5) == 12


def test_a_warning_names_the_line_of_its_op():
    def program(ex):
        (1 / (ex.tensor(np.ones(2)) - 1)).numpy()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        explore(program, runs=1)
    assert {(x.filename, x.lineno) for x in caught} == {
        (__file__, program.__code__.co_firstlineno + 1)
    }


def test_the_ops_of_a_captured_function_are_seen():
    def program(ex):
        data = np.ones(4)
        doubled = ex.capture(lambda x: x * 2, data)(ex.tensor(data, copy=False))
        data[:2] = 5
        return doubled.numpy()

    with pytest.raises(runnext.RaceError, match="data race"):
        explore(program, runs=1)


def test_an_await_under_an_event_loop_starts_a_graph():
    async def main(ex):
        return float(await (ex.tensor(np.ones(2)) + 1).sum())

    assert explore(lambda ex: asyncio.run(main(ex)), runs=5) == 4


@pytest.mark.parametrize("switch", ["lines", "sync", "tasks"])
def test_each_op_is_a_task_only_where_older_tokens_need_that(switch):
    def program(ex):
        (ex.tensor(np.ones(2)) * 2 + 1 - 3).event.wait()
        return ex.stats().tasks_run

    assert explore(program, runs=1, switch=switch) == (3 if switch == "tasks" else 1)
