"""A program as generated CUDA kernels, which CuPy compiles and launches."""
