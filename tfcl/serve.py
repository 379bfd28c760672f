"""Entry point of `python -m tfcl.serve`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.serve import main

if __name__ == "__main__":
    run_command(main)
