"""Tensors and dispatch. Private; import `Tensor` from `runnext`."""
