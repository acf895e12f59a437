"""A large reduction that is not deferred still runs in tiles, so that it rounds as if it were."""

from typing import Any

import numpy as np

from runnext.core.scheduler import Scheduler
from runnext.memory.layout import Layout
from runnext.memory.plain import spanning
from runnext.memory.storage import Replica
from runnext.tensor.fusion.alerts import can_report
from runnext.tensor.fusion.eligibility import can_fuse, forms_of
from runnext.tensor.fusion.entries import Block, Entry, Part, new_part
from runnext.tensor.fusion.program import run_program
from runnext.tensor.inference import infer
from runnext.tensor.record import OpRecord
from runnext.tensor.sites import Site


def reduce_in_tiles(
    scheduler: Scheduler, record: OpRecord, operand: Any, site: Site
) -> tuple[Any] | None:
    """As `run_kernel` does, or None if it is not for tiles."""
    if record.outs or forms_of([operand]) is None:
        return None
    (layout,) = infer(record, record.op.shape([operand.shape], record.params))
    errstate: Any = np.geterr()
    if not (can_fuse(record, [operand], layout) and can_report(errstate)):
        return None
    assert isinstance(layout, Layout)
    buffer, within = spanning(operand)
    source, output = Part(Block(Replica(buffer)), within), new_part(layout)
    entry = Entry(record.op, [source], record.params, output, False, site, errstate)
    for alert in run_program(scheduler, [entry], [output.block]).alerts:
        alert.report()
    return (output.value(),)
