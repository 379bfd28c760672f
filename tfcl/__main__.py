"""Entry point of `tfcl COMMAND`, which is equivalent to `python -m tfcl.COMMAND`."""

import importlib

from tfcl import __version__
from tfcl.cli.command import run_command
from tfcl.common.errors import UserError, format_suggestion

COMMANDS = {
    "learn": "Create a model, or train a saved one on new data",
    "predict": "Predict the labels of new inputs",
    "edit": "Remove samples, forget, rename or join classes, merge two models, or undo",
    "describe": "Print a model's settings, classes and history",
    "evaluate": "Score a model on labelled data",
    "serve": "Predict and learn over HTTP",
    "export": "Write a model for TensorFlow, LiteRT or ONNX Runtime",
    "main": "Run one experiment",
    "sweep": "Run a grid of experiments",
    "report": "Summarise finished runs",
    "extract": "Write a data set's features",
    "conformance": "Run the conformance suite on a method",
}


def dispatch_command(arguments: list[str]) -> None:
    name, *flags = arguments or ["--help"]
    if name in ("-h", "--help"):
        print("Usage: tfcl COMMAND [--help | FLAGS], or tfcl --version\n")
        for command, description in COMMANDS.items():
            print(f"  {command:13}{description}")
    elif name == "--version":
        print(f"tfcl {__version__}")
    elif name in COMMANDS:
        importlib.import_module(f"tfcl.cli.commands.{name}").main(flags)
    else:
        raise UserError(
            f"Unknown command {name!r}; see tfcl --help.{format_suggestion(name, COMMANDS)}"
        )


def run() -> None:
    run_command(dispatch_command)


if __name__ == "__main__":
    run()
