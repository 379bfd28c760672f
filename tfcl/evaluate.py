"""Entry point of `python -m tfcl.evaluate`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.evaluate import main

if __name__ == "__main__":
    run_command(main)
