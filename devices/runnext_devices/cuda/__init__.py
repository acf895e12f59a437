"""NVIDIA cards, through CuPy, which is imported only when one is asked for."""
