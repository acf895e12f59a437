"""What a trace holds, as read back from its file and its summary."""

import concurrent.futures
import gc
import json
import sys
import threading
import weakref
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

import runnext
from against_numpy import pending
from runnext import nn
from support import PATIENCE, fail, until, workers_held

LARGE = 1 << 19


class Saved:
    """A trace's file, checked for what Perfetto requires of it."""

    def __init__(self, trace, folder):
        trace.save(folder / "run.json")
        whole = json.loads((folder / "run.json").read_bytes())
        self.facts, kinds = whole["otherData"], defaultdict(list)
        for event in whole["traceEvents"]:
            kinds[event["ph"]].append(event)
        names = {x["tid"]: x["args"]["name"] for x in kinds["M"] if x["name"] == "thread_name"}
        self.slices = [{**x, **x["args"], "track": names[x["tid"]]} for x in kinds["X"]]
        self.steals = [(names[x["tid"]], x["args"]) for x in kinds["i"] if x["s"] == "t"]
        self.fallbacks = [x["args"] for x in kinds["i"] if x["name"] == "CPU fallback"]
        self.tracks = set(names.values())
        for track in self.tracks:
            on_it = [x for x in self.slices if x["track"] == track]
            assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(on_it))
        assert [x["id"] for x in kinds["s"]] == [x["id"] for x in kinds["f"]]
        ends = zip(kinds["s"], kinds["f"], strict=True)
        self.arrows = {(self._name_at(source), self._name_at(target)) for source, target in ends}

    def named(self, name):
        return [x for x in self.slices if x["name"] == name]

    def _name_at(self, point):
        on_track = [x for x in self.slices if x["tid"] == point["tid"]]
        return next(x["name"] for x in on_track if x["ts"] <= point["ts"] <= x["ts"] + x["dur"])


def here(lines_up=0):
    return f"{__file__}:{sys._getframe(1).f_lineno - lines_up}"


def named(ex, name, fn=int, *args):
    return ex.options(name=name).submit(fn, *args)


def test_tasks_have_slices_lines_bytes_and_arrows(ex, tmp_path):
    with ex.trace() as trace:
        made, line = ex.submit(np.zeros, 100), here()
        ex.gather([named(ex, "left", len, made), named(ex, "right", fail, KeyError())]).exception()
        ex.shutdown()
    saved = Saved(trace, tmp_path)
    assert saved.facts == {"format": "runnext", "version": 1, "complete": True}
    assert saved.tracks == {"worker 0", "worker 1", "MainThread"}
    (zeros,) = saved.named("zeros")
    assert (zeros["line"], zeros["bytes"], zeros["track"][:6]) == (line, 800, "worker")
    assert saved.named("right")[0]["raised"] == "KeyError"
    assert ("zeros", "left") in saved.arrows
    summary = trace.summary()
    assert summary.by_op.keys() == {"zeros", "left", "right"}
    assert (
        summary.by_line[line]
        == summary.by_op["zeros"]
        == (1, pytest.approx(zeros["dur"] / 1e6, abs=1e-8), 800)
    )


def test_a_steal_is_on_the_thiefs_track(ex, tmp_path):
    stolen = threading.Event()
    with ex.trace() as trace:
        ex.submit(lambda: named(ex, "loot", stolen.set) and stolen.wait(PATIENCE)).result()
    saved = Saved(trace, tmp_path)
    ((thief, details),) = saved.steals
    assert thief == saved.named("loot")[0]["track"] != details["from"]
    assert details["tasks"] == 1


@pytest.mark.parametrize("way", ["inline", "suspended", "standard", "async"])
def test_a_task_that_waits_leaves_its_worker_to_the_other(way, tmp_path):
    def parent():
        child = named(ex, "child")
        concurrent.futures.wait([child]) if way == "standard" else child.result()

    async def awaiting():
        await named(ex, "child")

    with runnext.Executor(1, inline=way == "inline") as ex, ex.trace() as trace:
        named(ex, "parent", awaiting if way == "async" else parent).result()
    saved = Saved(trace, tmp_path)
    on_worker = [x["name"] for x in saved.slices if x["track"] == "worker 0"]
    assert on_worker == ["parent", "child", "parent"]
    assert ("child", "parent") in saved.arrows
    assert trace.summary().by_op["parent"].calls == 1


def test_a_blocking_stretch_is_on_its_threads_track(single, tmp_path):
    def reads():
        with runnext.blocking():
            return threading.current_thread().name

    with single.trace() as trace:
        thread = named(single, "reads", reads).result()
    tracks = [x["track"] for x in Saved(trace, tmp_path).named("reads")]
    assert tracks == ["worker 0", "worker 0", thread]


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("size", [10, LARGE])
def test_every_op_is_counted_once_on_its_line(ex, size):
    lines = {}

    def compute(x):
        doubled, lines["multiply"] = x * 2, here()
        grown, lines["exp"] = np.exp(doubled), here()
        ordered, lines["sinc"] = np.sinc(grown), here()
        total, lines["sum"] = ordered.sum(), here()
        return float(total)

    with ex.trace() as trace:
        compute(ex.tensor(np.zeros(size)))
    summary = trace.summary()
    for op, line in lines.items():
        assert summary.by_op[op] == summary.by_line[line]
        assert summary.by_op[op][::2] == (1, 8 if op == "sum" else 8 * size)
        assert summary.by_op[op].seconds > 0


def test_an_op_in_pieces_is_one_call_and_is_short_on_the_critical_path(ex):
    images, filters = ex.zeros((16, 64, 64, 16), "f4"), ex.zeros((3, 3, 16, 16), "f4")
    with ex.trace() as trace:
        result, line = nn.conv2d(images, filters).numpy(), here()
    summary = trace.summary()
    assert summary.by_line[line][::2] == summary.by_op["conv2d"][::2] == (1, result.nbytes)
    assert any(span.divisible for x in trace._timeline().tracks for span in x.spans)


def test_a_device_has_a_track_for_each_stream(tmp_path):
    with runnext.Executor(2, devices=[runnext.SimulatedDevice()]) as ex, ex.trace() as trace:
        np.tanh(ex.tensor(np.ones((10, 10)), device="sim:0")).sum(0).numpy()
        ex.options(device="sim:0").submit(len, np.ones(5)).result()
    saved = Saved(trace, tmp_path)
    on_streams = [
        (x["track"], x["name"], x.get("bytes")) for x in saved.slices if "sim" in x["track"]
    ]
    assert sorted(x for x in on_streams if x[2]) == [
        ("sim:0 compute", "tanh, sum", 80),
        ("sim:0 download", "receive", 80),
        ("sim:0 upload", "send", 40),
        ("sim:0 upload", "send", 800),
    ]
    assert ("sim:0 compute", "kernels of len", None) in on_streams
    assert ("send", "tanh, sum") in saved.arrows


def test_each_cpu_fallback_has_its_line_and_the_bytes_that_it_fetched(tmp_path):
    with runnext.Executor(2, devices=[runnext.SimulatedDevice()]) as ex, ex.trace() as trace:
        x, y = (ex.tensor(np.eye(size), device="sim:0") + 1 for size in (10, 20))
        first = sys._getframe().f_lineno + 2
        for _ in range(3):
            np.linalg.solve(x + 1, x).numpy()  # `x` comes once
        np.block([[y[:2], y[2:4]]])  # has no row, and two views of one block
        np.linalg.det(y).numpy()
    summary, lines = trace.summary(), [f"{__file__}:{first + step}" for step in range(3)]
    assert summary.cpu_fallbacks == [
        ("solve", lines[0], 3, 3200),
        ("block", lines[1], 1, 3200),
        ("det", lines[2], 1, 0),
    ]
    assert summary.by_op["receive"].bytes == 6400
    assert Saved(trace, tmp_path).fallbacks[3] == {"op": "block", "line": lines[1], "bytes": 3200}


@pytest.mark.filterwarnings("default")
def test_ops_of_several_steps_and_results_of_several_arrays():
    with runnext.Executor(2, devices=["sim:0"]) as ex, ex.trace() as trace:
        late, release = pending(ex, np.ones(4))
        on_device = np.tanh(late.to("sim:0"))
        release()
        on_device.numpy(), ex.tensor(np.ones(LARGE)).mean().numpy()
        ex.submit(np.linalg.qr, np.eye(2))
        ex.shutdown()
    totals = [trace.summary().by_op[op][::2] for op in ("send", "tanh", "mean", "qr")]
    assert totals == [(1, 32), (1, 32), (1, 8), (1, 64)]


def test_dask_tasks_have_their_names_and_arrows(ex, tmp_path):
    import runnext.dask

    graph = {("load", 0): (int,), ("load", 1): (int,), "total": (max, ("load", 0), ("load", 1))}
    with ex.trace() as trace:
        runnext.dask.get(graph, "total", executor=ex)
    assert trace.summary().by_op["load"].calls == 2
    assert ("load", "total") in Saved(trace, tmp_path).arrows


@pytest.mark.parametrize("limit", range(1, 40, 3))
def test_a_full_trace_keeps_its_latest_events(single, limit, tmp_path):
    def nested():
        with runnext.blocking():
            return float(single.tensor([1.0]).sum() + single.submit(int).result())

    with single.trace(max_events=limit) as trace:
        for _ in range(20):
            single.submit(nested).result()
    assert len([*trace._recording.events()]) == limit
    assert not Saved(trace, tmp_path).facts["complete"]
    assert "only the last part" in str(trace.summary())


@pytest.mark.filterwarnings("default")
def test_it_pins_no_array_and_leaves_nothing_behind(ex):
    array = np.ones(LARGE)
    with ex.trace() as trace:
        result = ex.submit(lambda x=array: x + 1).result()
        value = (ex.tensor(array, copy=False) * 2).numpy()
        references = list(map(weakref.ref, (array, result, value)))
        del array, result, value
        until(lambda: gc.collect() >= 0 and not any(x() is not None for x in references))
        assert "multiply" in trace.summary().by_op
    assert ex._scheduler.observer is ex._scheduler.tracer is None
    named(ex, "later").result()
    assert "later" not in trace.summary().by_op


def test_it_may_begin_and_end_while_tasks_run(ex, tmp_path):
    trace, release = ex.trace(), threading.Event()
    with workers_held(ex):
        queued = named(ex, "queued")
        trace.__enter__()
    queued.result()
    running = named(ex, "running", release.wait, PATIENCE)
    until(lambda: "running" in trace.summary().by_op)
    trace.__exit__(None, None, None)
    release.set()
    assert running.result()
    assert trace.summary().by_op.keys() == {"queued", "running"}
    assert len(Saved(trace, tmp_path).named("running")) == 1


def test_traces_overlap_and_open_inside_tasks(ex):
    def traced():
        with ex.trace() as inner:
            named(ex, "both").result()
        return inner

    with ex.trace() as outer:
        inner = named(ex, "outer", traced).result()
        named(ex, "last").result()
    assert inner.summary().by_op.keys() == {"both"}
    assert outer.summary().by_op.keys() == {"outer", "both", "last"}


@pytest.mark.parametrize("mode", ["race", "shuffle"])
def test_under_the_testing_modes(mode):
    with runnext.Executor(2, **{mode: 1}) as ex:
        with ex.trace() as trace:
            ex.submit(abs, ex.submit(int)).result()
        assert ex.submit(int).result() == 0
    assert trace.summary().by_op.keys() == {"int", "abs"}


def test_tracing_hides_no_race():
    def program(ex):
        shared = np.zeros(4)
        with ex.trace():
            ex.gather([ex.submit(shared.fill, value) for value in (1, 2)]).result()

    with pytest.raises(runnext.RaceError):
        runnext.explore(program, runs=20)


def test_names_stay_text(ex, tmp_path):
    class Nameless:
        def __call__(self):
            return 1

        def __getattr__(self, name):
            raise AttributeError(name) if name.startswith("__") else KeyError(name)

    name = '"\\\x1b[31m\n{0} é\ud800'
    with ex.trace() as trace:
        named(ex, name).result()
        assert ex.submit(Nameless()).result() == 1
    assert len(Saved(trace, tmp_path).named(name[:-1] + "?")) == 1
    assert repr(name) in str(trace.summary())
    assert "Nameless" in trace.summary().by_op


def test_misuse(ex, tmp_path):
    with pytest.raises(RuntimeError, match="has not begun"):
        ex.trace().summary()
    with pytest.raises(ValueError, match="max_events"):
        ex.trace(max_events=0)
    with ex.trace() as trace, pytest.raises(RuntimeError, match="only once"), trace:
        pass
    assert str(trace.summary()).endswith("No task or op ran.")
    assert trace.summary().speedup() == 1
    with pytest.raises(ValueError, match="at least 1"):
        trace.summary().speedup(0)
