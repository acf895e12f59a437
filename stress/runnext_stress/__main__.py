"""`python -m runnext_stress`, which is the same as `python -m runnext`."""

from runnext_stress.cli import app

app(prog_name="runnext")
