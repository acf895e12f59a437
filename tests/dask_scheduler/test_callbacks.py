import io
import threading
from copy import deepcopy

import dask
import dask.array as da
import pytest
from dask.callbacks import Callback
from dask.diagnostics import CacheProfiler, Profiler, ProgressBar
from dask.task_spec import Task, TaskRef

from support import PATIENCE, all_parked, fail, until

CHAIN = {"x": 1, "a": (abs, "x"), "b": (max, "a", "x"), "c": (abs, "b"), "unused": (abs, "x")}


def history(get):
    heard = []

    def hear(what):
        def note(*arguments):
            heard.append((what, deepcopy(arguments[:4] if what == "posttask" else arguments)))

        return note

    get(
        CHAIN,
        ["a", "c"],
        callbacks=[tuple(map(hear, ["start", "state", "pre", "posttask", "end"]))],
    )
    return heard


def test_callbacks_hear_what_they_do_from_dask(get):
    assert history(get) == history(dask.get)


def test_the_diagnostics(get):
    out, total = io.StringIO(), da.ones((30, 30), chunks=5).sum()
    with Profiler() as stock:
        total.compute(scheduler="sync")
    with ProgressBar(out=out), Profiler() as profile, CacheProfiler() as cache:
        assert total.compute(scheduler=get) == 900
    assert "100% Completed" in out.getvalue()
    assert len(profile.results) == len(stock.results)
    assert len(cache.results) == len(profile.results)


def test_callbacks_come_one_at_a_time(get, eager_switching):
    inside, overlaps = [], []

    def hear(*arguments):
        inside.append(None)
        sum(map(abs, range(200)))
        overlaps.append(len(inside))
        inside.pop()

    with Callback(pretask=hear, posttask=hear):
        da.ones(400, chunks=1).sum().compute(scheduler=get)
    assert set(overlaps) == {1}


def test_a_start_callback_may_replace_tasks_by_values(get):
    with Callback(start=lambda graph: graph.update(b=5)):
        assert get({"a": Task("a", fail, ValueError()), "b": (abs, "a"), "c": (abs, "b")}, "c") == 5


def test_a_nested_compute_is_not_reported(get):
    keys = []
    with Callback(pretask=lambda key, *_: keys.append(key)):
        assert get({"outer": (lambda: get({"inner": (abs, -1)}, "inner"),)}, "outer") == 1
    assert keys == ["outer"]


@pytest.mark.parametrize("which", ["start_state", "pretask", "posttask"])
def test_a_callbacks_error_ends_the_run(get, which):
    verdicts = []
    callback = Callback(
        **{which: lambda *_: fail(OSError("mine"))}, finish=lambda *told: verdicts.append(told[2])
    )
    with callback, pytest.raises(OSError, match="mine"):
        get(CHAIN, "c")
    assert verdicts == [True]


def test_nothing_is_reported_after_the_finish(ex, get):
    started, release, heard = threading.Event(), threading.Event(), []
    graph = {
        "slow": (lambda: started.set() or release.wait(PATIENCE),),
        "bad": (lambda: started.wait(PATIENCE) and 1 / 0,),
    }
    callback = Callback(
        posttask=lambda *_: heard.append("post"), finish=lambda *_: heard.append("end")
    )
    with callback, pytest.raises(ZeroDivisionError):
        get(graph, list(graph))
    release.set()
    until(lambda: all_parked(ex))
    assert heard == ["end"]


def test_cache_is_the_store_and_may_supply_keys(get):
    store = {"given": 0}
    graph = {"a": Task("a", abs, TaskRef("given")), "b": (str, "a")}
    assert get(graph, "b", cache=store) == "0"
    assert store == {"b": "0"}
