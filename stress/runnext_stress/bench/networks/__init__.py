"""The benchmarks of neural networks: inference, gradients and training."""
