"""Race mode for scripts and for pytest."""
