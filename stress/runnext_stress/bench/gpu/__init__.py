"""The benchmarks that `--device` selects, beside CuPy."""
