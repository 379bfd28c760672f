"""Entry point of `python -m tfcl.conformance`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.conformance import main

if __name__ == "__main__":
    run_command(main)
