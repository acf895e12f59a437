"""`make gpu-check`: the stress run, tests and benchmarks on a card, in one report."""
