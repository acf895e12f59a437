"""`python -m runnext`, which is the same as the `runnext` command."""

from runnext_stress.cli import app

if __name__ == "__main__":
    app(prog_name="runnext")
