"""Running one op on the host, now that its operands are there."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from runnext.core.scheduler import Scheduler
from runnext.tensor import ops
from runnext.tensor.graphs import routes
from runnext.tensor.graphs.lone_sum import sum_alone
from runnext.tensor.products import run_product
from runnext.tensor.record import OpRecord, run_kernel
from runnext.tensor.sharing import share_pieces
from runnext.tensor.sites import Site, user_frame


def run_on_host(
    scheduler: Scheduler, record: OpRecord, values: Sequence[Any], site: Site | None = None
) -> Any:
    """As `run_kernel` does. With no `site`, the op is being issued on this thread."""
    op, count = record.op, len(record.inputs)
    if op.has_pieces:
        share = partial(share_pieces, scheduler, op.name, calls_blas=op.profile == "product")
        return run_kernel(op, np, values[:count], {**record.params, "share": share}, values[count:])
    if op.profile == "product":
        return run_product(scheduler, record, values)
    if op.pattern == ops.REDUCTION and getattr(values[0], "size", 1) > routes.MAX_NUMPY_TERMS:
        results = sum_alone(scheduler, record, values[0], site or Site(user_frame(1)))
        if results is not None:
            return results
    return run_kernel(op, np, values[:count], record.params, values[count:])
