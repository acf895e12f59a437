"""Generated programs, against models that know the answer."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runnext
from runnext.race.detector.regions import MemoryRegion

EXAMPLES = 40 * int(os.environ.get("RUNNEXT_TEST_EFFORT", 1))
SIDE = 4

slices = st.builds(
    lambda start, length, step: slice(start, start + length, step),
    st.integers(0, SIDE - 1),
    st.integers(1, SIDE),
    st.integers(1, 2),
)
windows = st.tuples(slices, slices)


@st.composite
def graphs(draw, extra):
    """For each task: the earlier ones that it needs, and something more."""
    count = draw(st.integers(2, 10))
    return [
        (draw(st.sets(st.integers(0, index - 1), max_size=3)) if index else set(), draw(extra))
        for index in range(count)
    ]


def cells(window):
    return set(np.arange(SIDE * SIDE).reshape(SIDE, SIDE)[window].flat)


@settings(max_examples=2 * EXAMPLES)
@given(graphs(st.tuples(windows, st.booleans())), st.integers(0, 1000))
def test_a_race_is_reported_exactly_when_unordered_writes_overlap(graph, seed):
    ancestors, is_racy = [], False
    for needs, (window, declares) in graph:
        before = set(needs)
        rivals = [i for i in range(len(ancestors)) if cells(graph[i][1][0]) & cells(window)]
        before |= {i for i in rivals if declares and graph[i][1][1]}
        ancestors.append(before.union(*[ancestors[i] for i in before]))
        is_racy |= not ancestors[-1].issuperset(rivals)

    def run():
        x, futures = np.zeros((SIDE, SIDE)), []
        with runnext.Executor(race=seed) as ex:
            for value, (needs, (window, declares)) in enumerate(graph, 1):
                view = runnext.writes(x[window]) if declares else x[window]
                after = [futures[i] for i in sorted(needs)]
                futures.append(ex.options(after=after).submit(np.copyto, view, value))

    if is_racy:
        with pytest.raises(runnext.RaceError, match="data race"):
            run()
    else:
        run()


def by_arguments(ex, needs, number):
    return ex.submit(lambda *values: number + 3 * sum(values), *needs)


def by_waiting(ex, needs, number):
    return ex.submit(lambda: number + 3 * sum(future.result() for future in needs))


def by_awaiting(ex, needs, number):
    async def task():
        return number + 3 * sum(await ex.gather(needs))

    return ex.submit(task)


def in_a_group(ex, needs, number):
    def task():
        with ex.group() as group:
            parts = [group.submit(abs, future) for future in needs]
        return number + 3 * sum(part.result() for part in parts)

    return ex.submit(task)


def on_the_device(ex, needs, number):
    values = ex.tensor(ex.submit(np.array, ex.gather([0, *needs])))
    return ex.submit(lambda: int(number + 3 * values.to("sim:0").sum()))


@pytest.mark.parametrize("mode", ["shuffle", "race"])
@settings(max_examples=EXAMPLES)
@given(
    graphs(st.sampled_from([by_arguments, by_waiting, by_awaiting, in_a_group, on_the_device])),
    st.integers(0, 1000),
    st.integers(1, 3),
)
def test_any_graph_gives_the_serial_answer(mode, graph, seed, workers):
    expected, futures = [], []
    with runnext.Executor(workers, devices=["sim:0"], **{mode: seed}) as ex:
        for number, (needs, way) in enumerate(graph):
            expected.append(number + 3 * sum(expected[i] for i in needs))
            futures.append(way(ex, [futures[i] for i in sorted(needs)], number))
    assert [future.result(0) for future in futures] == expected


def add_in_place(ex, x, y):
    x += y


def combine(ex, x, y):
    x[...] = x * 2 - y


def add_on_the_device(ex, x, y):
    x[...] = (x + y) if ex is None else (x.to("sim:0") + y)


def add_in_a_task(ex, x, y):
    if ex is None:
        x += y
    else:
        ex.submit(add_in_place, None, runnext.writes(x), runnext.reads(y))


def add_by_a_tasks_own_ops(ex, x, y):
    def task(x, y):
        add_in_place(ex, ex.tensor(x, copy=False), ex.tensor(y, copy=False))

    if ex is None:
        x += y
    else:
        ex.submit(task, runnext.writes(x), runnext.reads(y))


def start_graph(ex, x, y):
    return ex and x.event


def read(ex, x, y):
    return float(x.sum())


MOVES = [
    *(add_in_place, combine, add_on_the_device, add_in_a_task, add_by_a_tasks_own_ops),
    *(start_graph, read),
]
halves = st.tuples(st.integers(0, 2), st.sampled_from([slice(2), slice(2, 4), slice(1, 3)]))


@pytest.mark.filterwarnings("default::RuntimeWarning")  # or no op would join a graph on the host
@settings(max_examples=EXAMPLES // 6)
@given(
    st.lists(st.tuples(st.sampled_from(MOVES), halves, halves), min_size=3, max_size=10),
    st.integers(0, 1000),
    st.integers(1, 3),
)
def test_any_mix_of_fused_graphs_tasks_and_transfers_gives_the_serial_answer(moves, seed, workers):
    def program(ex):
        xs = [np.arange(4.0) + number for number in range(3)]
        if ex is not None:
            xs = [ex.tensor(xs[0]), ex.tensor(xs[1], copy=False), ex.tensor(xs[2]) * 1]
        values = [move(ex, xs[i][part], xs[j][other]) for move, (i, part), (j, other) in moves]
        return [x for x in values if type(x) is float], [x.tolist() for x in xs]

    options = {"max_workers": workers, "devices": ["sim:0"], "switch": "sync"}
    assert runnext.explore(program, runs=6, seed=seed, **options) == program(None)


@given(st.lists(st.tuples(windows, st.sampled_from("Bhd"), st.booleans()), min_size=2, max_size=2))
def test_two_regions_meet_exactly_where_their_bytes_do(choices):
    raw, painted, regions = np.zeros(8 * SIDE * SIDE, np.uint8), [], []
    for window, dtype, is_flipped in choices:
        view = raw.view(dtype).reshape(SIDE, -1)[window]
        view = view.T[::-1] if is_flipped else view
        raw[...] = 0
        view[...] = np.frombuffer(b"\1" * 8, dtype)[0]
        painted.append(raw.astype(bool))
        regions.append(MemoryRegion.of(view))
    common = regions[0].common_addresses(regions[1]) - raw.ctypes.data
    assert bool(len(common)) == (painted[0] & painted[1]).any()
    assert (painted[0] & painted[1])[common].all()
