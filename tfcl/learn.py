"""Entry point of `python -m tfcl.learn`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.learn import main

if __name__ == "__main__":
    run_command(main)
