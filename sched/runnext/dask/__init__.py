"""A scheduler for Dask: `dask.config.set(scheduler=runnext.dask.get)`."""

from runnext.dask.scheduling import get

__all__ = ["get"]
