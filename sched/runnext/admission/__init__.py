"""Reasons to hold a ready task: `memory_limit`, and one function at a time on a device."""
