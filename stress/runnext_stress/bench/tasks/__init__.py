"""The benchmarks of the task scheduler, beside thread pools, Dask and trio."""
