"""Choosing the device on which an op runs, and counting the ops that fall back to the CPU."""
