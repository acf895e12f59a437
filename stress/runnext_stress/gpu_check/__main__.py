import typer

from runnext_stress.gpu_check.command import gpu_check

typer.run(gpu_check)
