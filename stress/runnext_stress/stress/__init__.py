"""`runnext stress`.

A *round* runs several random programs on one executor, in a child process, and checks each against
a serial model. `rounds.py` puts one together. `program/` instead repeats a user's own program.
"""
