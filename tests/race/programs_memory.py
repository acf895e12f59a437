"""Programs that race on the memory of an array."""

from dataclasses import dataclass

import numpy as np

import runnext
from race.programs import bug
from runnext import reads, writes

HISTOGRAM = np.zeros(4, int)


def fill(part, value):
    part[...] = value


def double(part):
    part *= 2


def total(part):
    return float(part.sum())


@bug("race on [4] of", "'double' @`else 5`", "'double' @`signal[4:]`")
def chunks_overlap_by_one(ex, fixed=False):
    signal = np.ones(8)
    ex.submit(double, signal[: 4 if fixed else 5])
    ex.submit(double, signal[4:])


@bug("race on [4:11:6] of", "'fill' @`[::2]`", "'fill' @`else 3`")
def strides_meet(ex, fixed=False):
    samples = np.zeros(12)
    ex.submit(fill, samples[::2], 1)
    ex.submit(fill, samples[1 :: 2 if fixed else 3], 2)


@bug("race on [1, 2] of", "shape (4, 4)", "`grid[1]`", "`grid.T[2]`")
def row_crosses_a_transposed_row(ex, fixed=False):
    grid = np.zeros((4, 4))
    row = ex.submit(fill, grid[1], 1)
    ex.options(after=[row] if fixed else []).submit(fill, grid.T[2], 2)


@bug("race on table[2, 0:2]", "bump' @`submit` writes it, undeclared")
def closure_binds_the_loop_variable_late(ex, fixed=False):
    table = np.zeros((3, 2))
    for row in range(3):

        def bump(own=row):
            table[own if fixed else row] += 1  # noqa: B023

        ex.submit(bump)
    ex.shutdown()
    return table


@bug("race on HISTOGRAM[1]", "count' @`[0, 1]`", "count' @`[1, 3]`")
def global_accumulator(ex, fixed=False):
    def count(values):
        HISTOGRAM[:] += np.bincount(values, minlength=4)

    HISTOGRAM[:] = 0
    first = ex.submit(count, [0, 1])
    ex.options(after=[first] if fixed else []).submit(count, [1, 3])


@dataclass
class Model:
    weights: np.ndarray

    def train(self):
        self.weights -= 0.5

    def decay(self):
        self.weights *= 0.9


@bug("race on self.weights[0:3]", "'Model.train' @`.train)`", "'Model.decay' @`.decay`")
def methods_share_an_attribute(ex, fixed=False):
    model = Model(np.ones(3))
    training = ex.submit(model.train)
    if fixed:
        training.result()
    ex.submit(model.decay).result()


@bug("[0:2, 2:4]", "'fill' @`:4]`", "'fill' @`if fixed` writes it, undeclared")
def dropped_writes(ex, fixed=False):
    grid = np.zeros((3, 6))
    ex.submit(fill, writes(grid[:2, :4]), 1)
    before = ex.submit(total, reads(grid[0]))
    ex.submit(fill, writes(grid[:2, 2:]) if fixed else grid[:2, 2:], 2)
    ex.submit(fill, writes(grid[2]), 3)
    return before, ex.submit(total, reads(grid))


@bug("[0, 0:4]", "'fill' @`fill` writes", "'total' @`total` reads it, undeclared")
def dropped_reads(ex, fixed=False):
    grid = np.zeros((2, 4))
    ex.submit(fill, writes(grid[0]), 1)
    return ex.submit(total, reads(grid) if fixed else grid).result()


@bug(
    "race on values[0:3:2]",
    "median' @`if fixed` writes it",
    "'argmax' @`argmax` reads it, as declared",
)
def writes_what_it_declared_as_read(ex, fixed=False):
    def median(values):
        values.sort()
        return values[1]

    data = np.array([3.0, 2.0, 1.0])
    middle = ex.submit(median, writes(data) if fixed else reads(data))
    return middle, ex.submit(np.argmax, reads(data))


@bug("[0:4]", "the submitting code writes it", "'total' @`submit` reads it, undeclared")
def input_buffer_is_reused(ex, fixed=False):
    buffer, totals = np.zeros(4), []
    for batch in (1, 2):
        buffer[:] = batch
        totals.append(ex.submit(total, buffer.copy() if fixed else buffer))
    return [each.result() for each in totals]


@bug("race on scratch[0:2]", "norm' @`submit` writes it, undeclared")
def scratch_space_is_shared(ex, fixed=False):
    def norm(vector, scratch):
        return np.square(vector, out=scratch).sum()

    scratch = np.zeros(3)
    return [ex.submit(norm, row, np.zeros(3) if fixed else scratch) for row in np.eye(3) + 1]


@bug("[0:4]", "centre' @`centred =` writes it, undeclared", "'total' @`total` reads it, undeclared")
def dependant_changes_a_shared_result(ex, fixed=False):
    def centre(values):
        values = values.copy() if fixed else values
        values -= values.mean()
        return values

    loaded = ex.submit(np.arange, 4.0)
    centred = ex.submit(centre, loaded)
    return centred, ex.submit(total, loaded)


@bug(
    "race on out[0:3]",
    "'fill' @`fill` writes it, undeclared",
    "'total' @`total` reads it, undeclared",
)
def nested_task_is_not_awaited(ex, fixed=False):
    def prepare(out):
        child = ex.submit(fill, out, 1)
        if fixed:
            child.result()

    data = np.zeros(3)
    ex.submit(prepare, data).result()
    return ex.submit(total, data).result()


@bug("race on source[", "smooth' @`left =`", "smooth' @`right =`", "reads it, undeclared")
def stencil_updates_in_place(ex, fixed=False):
    def smooth(source, target, start, stop):
        target[start:stop] = (source[start - 1 : stop - 1] + source[start + 1 : stop + 1]) / 2

    heat = np.arange(8.0) ** 2
    new = heat.copy() if fixed else heat
    left = ex.submit(smooth, heat, new, 1, 4)
    right = ex.submit(smooth, heat, new, 4, 7)
    ex.gather([left, right]).result()
    return new


@bug(
    "race on [0:2] of",
    "the submitting code writes it before `return`",
    "the tensor op 'multiply' (issued at `* 2`) reads it",
)
def submitter_changes_a_borrowed_array(ex, fixed=False):
    frame = np.ones(4)
    doubled = ex.tensor(frame, copy=fixed) * 2
    frame[:2] = 0
    return doubled.numpy()


@bug("race on [2:4] of", "'fill' @`fill` writes it, undeclared", "'sum' (issued at `sum`) reads it")
def task_races_with_a_tensor_op(ex, fixed=False):
    data = np.ones(4)
    borrowed = ex.tensor(data, copy=False)
    ex.submit(fill, writes(data[2:]) if fixed else data[2:], 5)
    return float(borrowed.sum())


@bug("race on [2:4] of", "the submitting code writes it", "'fill' @`out[2:]`")
def task_outlives_its_group(ex, fixed=False):
    out = np.zeros(4)
    with ex.group() as group:
        group.submit(fill, out[:2], 1)
        (group if fixed else ex).submit(fill, out[2:], 2)
    out += 1
    return out


@bug("race on data[0:3]", "'fill' @`filling =`", "'double' @`double`")
def async_task_forgets_an_await(ex, fixed=False):
    async def pipeline(data):
        filling = ex.submit(fill, data, 1)
        if fixed:
            await filling
        await ex.submit(double, data)

    ex.submit(pipeline, np.full(3, 7.0)).result()


@bug("race on out[0:3]", "the submitting code writes it", "download' @`prefetch =`")
def buffer_is_reused_after_a_failed_cancel(ex, fixed=False):
    def download(out):
        ex.submit(abs, 1).result()
        out[:] = 1

    buffer = np.zeros(3)
    prefetch = ex.submit(download, buffer)
    ex.submit(abs, 2).result()
    if not prefetch.cancel() and fixed:
        prefetch.result()
    buffer[:] = 2


@bug(
    "race on [0:4] of",
    "a send to sim:0 (issued at `SendContext`) reads it",
    "the submitting code writes it before `return`",
    simulated=True,
)
def source_changes_before_its_release(ex, fixed=False):
    frame = np.arange(1.0, 5.0)
    send = runnext.SendContext(frame, "sim:0")
    if fixed:
        send.source_released.wait()
    frame[:] = 0
    return send.result().get()


@bug("the result differs", "(0.0)", "(4.0)", "sim:0", simulated=True)
def received_array_is_read_early(ex, fixed=False):
    out = np.zeros(4)
    on_device = runnext.SendContext(np.ones(4), "sim:0").result()
    receive = runnext.ReceiveContext(on_device, out=out)
    if fixed:
        receive.event.wait()
    return out.sum()


@bug("data race on", "writes it in 'add', issued by the submitting code at `+= 1`", simulated=True)
def device_array_changes_under_a_function(ex, fixed=False):
    weights = runnext.SendContext(np.ones(4), "sim:0").result()
    squares = ex.options(device="sim:0").submit(np.square, weights)
    if fixed:
        squares.result()
    weights += 1
    return squares.result().get()
