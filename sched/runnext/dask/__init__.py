"""A scheduler for Dask: `dask.config.set(scheduler=runnext.dask.get)`.

`get` numbers the tasks that it needs (`graph`), and puts them in a serial *order* that frees
results early (`order`). A `run` then starts the ready tasks that come first in that order, and
measures their results (`sizes`). As the memory that it holds grows, it simulates the rest of the
run in several orders and changes to the best (`reorder`). Only `internals` imports Dask's private
parts.
"""

from runnext.dask.scheduling import get

__all__ = ["get"]
