"""The benchmarks of `@runnext.parallel`, on NumPy code written the plain way."""
