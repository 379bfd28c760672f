"""Entry point of `python -m tfcl.main`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.main import main

if __name__ == "__main__":
    run_command(main)
