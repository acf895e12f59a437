"""The graphs that stress the native engine, and the faults that their checks must find."""

import random
import threading

import pytest

import runnext
from runnext.backends import host
from runnext.core.lowlevel import IS_COMPILED, Job
from runnext_stress.stress import engine_graphs
from runnext_stress.stress.engine_graphs import PythonJobTrial, ReplayTrial
from runnext_stress.stress.rounds import play
from runnext_stress.stress.settings import DEFAULT_SIZE, Fault, Round
from support import PATIENCE

pytestmark = pytest.mark.skipif(not IS_COMPILED, reason="needs the native engine")


@pytest.fixture(autouse=True)
def _frequent_faults(monkeypatch):
    monkeypatch.setattr(engine_graphs, "_FAULT_RATE", 0.5)


def played(kind, ex, *faults):
    trial = kind(ex, random.Random(0), Round(0, 1000, faults=frozenset(faults)))
    trial.play()
    trial.play_alone()
    return trial


def problems(kind, ex, *faults):
    return "\n".join(played(kind, ex, *faults).check())


@pytest.mark.parametrize("kind", [ReplayTrial, PythonJobTrial])
def test_they_pass_with_faults(ex, kind):
    trial = played(kind, ex, Fault.ERRORS, Fault.CANCELLATIONS)
    assert [*trial.check()] == []
    assert Fault.ERRORS in trial.events


@pytest.mark.parametrize("kind", [ReplayTrial, PythonJobTrial])
@pytest.mark.parametrize("size", [1, DEFAULT_SIZE])
def test_a_round_of_any_size_runs_two_batches_at_once(ex, monkeypatch, kind, size):
    def run_batch(self, seed):
        with runnext.blocking():
            arrivals.append(barrier.wait(PATIENCE))

    arrivals, barrier = [], threading.Barrier(2)
    monkeypatch.setattr(kind, "_run_batch", run_batch)
    kind(ex, random.Random(0), Round(0, size)).play()
    assert sorted(arrivals) == [0, 1]


def test_each_node_that_was_checked_is_counted_once(ex, monkeypatch):
    def check_nodes(nodes, *arguments, check=engine_graphs._check_nodes, **options):
        checked.append(len(nodes))
        return check(nodes, *arguments, **options)

    checked = []
    monkeypatch.setattr(engine_graphs, "_check_nodes", check_nodes)
    assert problems(PythonJobTrial, ex) == ""
    counts = ex.stats().engine
    assert counts.tiles > counts.nodes == sum(checked)


def test_only_nodes_that_ran_are_counted(ex):
    def fail(tile):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        engine_graphs.run_job(ex._scheduler, Job([(int, 5, ()), (fail, 1, (0,)), (int, 1, (1,))]))
    assert ex.stats().engine.nodes == 1


def test_rounds_of_earlier_versions_have_none(monkeypatch):
    monkeypatch.delattr(engine_graphs, "ReplayTrial")
    assert play(Round(0, 40, version=3)).problems == []
    assert "ReplayTrial" in play(Round(0, 40)).problems[0]


def plant_in_jobs(monkeypatch, change):
    monkeypatch.setattr(engine_graphs, "Job", lambda nodes: Job(change(nodes)))


def test_lost_dependencies_of_kernels_are_found(ex, monkeypatch):
    def only_the_latest(kernels, blocks, real=host.dependencies):
        return [sorted(earlier)[-1:] for earlier in real(kernels, blocks)]

    monkeypatch.setattr(host, "dependencies", only_the_latest)
    monkeypatch.setattr("runnext.tensor.capture.plan._WORTH_A_HELPER_SECONDS", -1)
    assert "differs from NumPy's" in problems(ReplayTrial, ex)


def test_a_lost_floating_point_error_is_found(ex, monkeypatch):
    monkeypatch.setattr(host.Compiled, "named", lambda self, errors: iter(()))
    assert "raised no FloatingPointError" in problems(ReplayTrial, ex, Fault.ERRORS)


def test_nodes_that_run_early_are_found(ex, monkeypatch):
    plant_in_jobs(monkeypatch, lambda nodes: [(work, tiles, ()) for work, tiles, _ in nodes[::-1]])
    assert "differs from NumPy's" in problems(PythonJobTrial, ex)


def test_a_node_that_runs_twice_is_found(ex, monkeypatch):
    plant_in_jobs(monkeypatch, lambda nodes: [*nodes, nodes[-1]])
    assert "tiles, and has" in problems(PythonJobTrial, ex)


def test_a_job_that_ignores_its_cancellation_is_found(ex, monkeypatch):
    def run_a_copy(scheduler, job, run=engine_graphs.run_job):
        run(scheduler, Job(made[-1]))

    made = []
    plant_in_jobs(monkeypatch, lambda nodes: made.append(nodes) or nodes)
    monkeypatch.setattr(engine_graphs, "run_job", run_a_copy)
    assert "ended with success, not cancellations" in problems(
        PythonJobTrial, ex, Fault.CANCELLATIONS
    )
