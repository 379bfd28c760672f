"""Entry point of `python -m tfcl.export`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.export import main

if __name__ == "__main__":
    run_command(main)
