"""What a trace makes of replays, and when it advises them."""

import inspect
import json

import numpy as np
import pytest

import runnext
from native_rig import needs_engine
from runnext.core.hooks import Share
from runnext.tracing.summary import small_ops

pytestmark = [pytest.mark.filterwarnings("default"), pytest.mark.not_in_race_mode]

PLACE = ("file", 1)


def line_of(fn, offset):
    return f"{__file__}:{inspect.getsourcelines(fn)[1] + offset}"


def step(x):
    y = np.sin(x)
    return y * 0.5 + x


def loop(x, turns=400):
    for _ in range(turns):
        x = step(x)
    return x


def replaying(graph, x):
    for _ in range(3):
        x = graph(x)
    return x.numpy()


def summary_of(ex, fn):
    with ex.trace() as trace:
        fn()
    return trace.summary()


@pytest.mark.parametrize("way", ["by a shortcut", "dispatched", "in graphs", "as tasks"])
def test_many_small_ops_get_advice_with_their_lines(ex, way):
    ex._dispatcher.has_small_op_path = way == "by a shortcut"
    if way in ("in graphs", "as tasks"):
        ex._dispatcher.inline_seconds = -1
    with np.errstate(all="raise" if way == "as tasks" else "ignore"):
        summary = summary_of(ex, lambda: loop(ex.tensor(np.ones(16))).numpy())
    assert ("fused ops" in summary.by_op) == (way == "in graphs")
    assert [*summary.small_ops.items()] == [(line_of(step, 2), 800), (line_of(step, 1), 400)]
    assert "1,200 tensor ops were too small" in str(summary)


def test_small_writes_in_place_count(ex):
    x = ex.tensor(np.ones(16))
    summary = summary_of(ex, lambda: [x.__iadd__(1.0) for _ in range(1000)])
    assert [*summary.small_ops.values()] == [1000]


@pytest.mark.parametrize(("size", "turns"), [(16, 300), (25_000, 400)], ids=["few", "large"])
def test_few_or_large_ops_get_no_advice(ex, size, turns):
    summary = summary_of(ex, lambda: loop(ex.tensor(np.ones(size)), turns).numpy())
    assert summary.by_op["sin"].calls == turns
    assert not summary.small_ops
    assert "capture" not in str(summary)


def test_small_tasks_are_no_tensor_ops(ex):
    summary = summary_of(ex, lambda: ex.gather([ex.submit(int) for _ in range(1000)]).result())
    assert not summary.small_ops


@pytest.mark.parametrize(
    ("other", "is_advised"),
    [
        (Share("matmul", PLACE, 0, 8, 5, 1e-3), True),
        (Share("matmul", PLACE, 0, 8, 50, 1e-3), False),
        (Share("add", PLACE, 0, 8, 1, np.inf), True),
        (Share("task", PLACE, 0, 10**6), True),
        (Share("task", PLACE, 0, 10**9), False),
    ],
)
def test_small_ops_beside_much_other_work_get_no_advice(other, is_advised):
    small = Share("add", PLACE, 0, 8, 2000, 1e-9)
    assert small_ops([small, other]) == ({PLACE: 2000} if is_advised else {})


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_replays_are_listed_with_their_ops_and_end_the_advice(device):
    with runnext.Executor(2, devices=[runnext.SimulatedDevice(latency=0)]) as ex:
        x = ex.tensor(np.ones(16), device=device)
        graph = ex.capture(step, x)
        summary = summary_of(ex, lambda: (replaying(graph, x), loop(ex.tensor(np.ones(16)))))
    assert summary.replays == [("step", line_of(replaying, 2), 3)]
    assert not summary.small_ops
    assert "\nreplay " in str(summary)
    assert "capture" not in str(summary)


@needs_engine
def test_a_replay_shows_its_kernels_and_each_line_once(ex, tmp_path):
    x = ex.tensor(np.ones(16))
    graph = ex.capture(loop, x, 10)
    with ex.trace() as trace:
        graph(x, 10).numpy()
    by_line = trace.summary().by_line
    assert by_line[line_of(step, 1)][::2] == (10, 10 * 128)
    assert by_line[line_of(step, 2)][::2] == (20, 20 * 128)
    trace.save(tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_bytes())["traceEvents"]
    (mark,) = [x["args"] for x in events if x["name"] == "replay"]
    (ran,) = [x["args"] for x in events if "kernels" in x.get("args", ())]
    assert mark["graph"] == "loop"
    assert ran["ops"] == [
        f"{op} at {line_of(step, line)}" for op, line in [("sin", 1), ("multiply", 2), ("add", 2)]
    ]
    assert {op for kernel in ran["kernels"] for op in kernel["ops"]} == set(ran["ops"])


def test_a_graphs_name_stays_text(ex):
    def fn(x):
        return x + 1

    fn.__qualname__ = "\x1b[2J"
    graph = ex.capture(fn, np.ones(1))
    assert "\x1b" not in str(summary_of(ex, lambda: graph(np.ones(1)).numpy()))
