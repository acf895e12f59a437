"""Tensors, the op table and dispatch. Private; import `Tensor` from `runnext`."""
