"""Replays on every device."""

import numpy as np

from support import assert_same

X = np.arange(1.0, 13).reshape(3, 4)


def test_a_replay_runs_where_its_examples_were(ex, rig, put):
    w = put(X)

    def step(x):
        w[1:] += x[:-1] * 2
        return (w @ x.T).sum(0)

    graph, expected = ex.capture(step, put(X)), X.copy()
    for x in (put(X), X + 1):
        result = graph(x)
        expected[1:] += np.asarray(x)[:-1] * 2
        assert result.device is rig.device
        assert_same(result, (expected @ np.asarray(x).T).sum(0))
    assert_same(w, expected)
    assert not ex.stats().cpu_fallbacks


def test_moves_are_recorded(ex, rig):
    graph = ex.capture(lambda x: ((y := x.to(rig.device) * np.arange(4)), y.to("cpu") + 1), X)
    there, here = graph(X + 1)
    assert (there.device, here.device.name) == (rig.device, "cpu")
    assert_same(there, (X + 1) * np.arange(4))
    assert_same(here, (X + 1) * np.arange(4) + 1)


def test_an_argument_on_a_device_comes_to_a_graph_on_the_cpu(ex, put):
    def double(x):
        x *= 2
        return x + 1

    x = put(X) + 1
    assert_same(ex.capture(double, X)(x), 2 * X + 3)
    assert_same(x, 2 * X + 2)
