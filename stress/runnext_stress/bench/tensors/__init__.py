"""The benchmarks of NumPy code on tensors, issued op by op or captured."""
