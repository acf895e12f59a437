from runnext_stress.cli import app

app(prog_name="runnext")
