"""Tensors on other devices than the host: placement, transfers, and users' functions there."""
