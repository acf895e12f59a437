"""A GPU in Python, on which a missing wait or an early free gives a wrong answer."""
