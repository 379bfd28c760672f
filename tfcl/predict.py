"""Entry point of `python -m tfcl.predict`."""

from tfcl.cli.command import run_command
from tfcl.cli.commands.predict import main

if __name__ == "__main__":
    run_command(main)
