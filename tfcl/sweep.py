"""Entry point of `python -m tfcl.sweep`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.sweep import main

if __name__ == "__main__":
    run_command(main)
