"""From a NumPy call on tensors to an op, a view or the fallback. `table` lists the handlers."""
