"""Entry point of `python -m tfcl.report`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.report import main

if __name__ == "__main__":
    run_command(main)
