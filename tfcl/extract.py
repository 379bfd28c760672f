"""Entry point of `python -m tfcl.extract`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.extract import main

if __name__ == "__main__":
    run_command(main)
