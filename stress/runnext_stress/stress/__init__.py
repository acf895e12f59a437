"""`runnext stress`: random graphs, checked against serial NumPy."""
