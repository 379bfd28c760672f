"""Entry point of `python -m tfcl.describe`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.describe import main

if __name__ == "__main__":
    run_command(main)
