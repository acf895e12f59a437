"""The benchmarks of `runnext.dask.get`."""
