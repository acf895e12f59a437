"""A `dask.distributed` cluster as one more device."""

try:
    import distributed  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note('runnext.cluster needs the extra "dask": pip install "runnext[dask]"')
    raise

from runnext.cluster.device import ClusterDevice

__all__ = ["ClusterDevice"]
