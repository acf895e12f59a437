"""Ordinary NumPy programs, not tuned for anything. None changes its arguments."""
