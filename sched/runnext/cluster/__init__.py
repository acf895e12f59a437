"""A `dask.distributed` cluster as one more device.

A buffer on the cluster holds an immutable Dask future, and a write swaps in a new one. Other
threads post `requests` to the `client_thread`, which alone talks to Dask's client. It submits the
functions of `on_worker`, which Dask's workers import by that module's name.
"""

try:
    import distributed  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note('runnext.cluster needs the extra "dask": pip install "runnext[dask]"')
    raise

from runnext.cluster.device import ClusterDevice

__all__ = ["ClusterDevice"]
