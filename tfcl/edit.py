"""Entry point of `python -m tfcl.edit`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.edit import main

if __name__ == "__main__":
    run_command(main)
