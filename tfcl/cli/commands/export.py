"""Writes a model for serving: as a SavedModel, for LiteRT or for ONNX Runtime.

python -m tfcl.export --model_dir=pets --format=litert --output=pets.tflite
"""

from pathlib import Path

from tfcl.cli.command import start_tensorflow
from tfcl.cli.flags import parse_flags
from tfcl.cli.models import ModelOptions, load_model_for_prediction
from tfcl.common.errors import UserError
from tfcl.options import Options, option
from tfcl.storage import manifest


class ExportOptions(Options):
    format: str | None = option(
        None,
        "saved_model, litert or onnx. Default: by the suffix .tflite or .onnx, else saved_model.",
        choices=manifest.EXPORT_FORMATS,
    )
    quantize: str | None = option(
        None, "int8 makes a litert or onnx file a quarter of the size.", choices=("int8",)
    )
    output: str = option("", "The directory of a SavedModel, or the file of another format.")


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments, __doc__, [ModelOptions, ExportOptions])
    model_directory = flags.create_options(ModelOptions).directory
    options = flags.create_options(ExportOptions)
    if not options.output:
        raise UserError("--output is required. See --help.")

    start_tensorflow()
    from tfcl.serving.export import export_model

    export_model(
        load_model_for_prediction(model_directory),
        Path(options.output).expanduser(),
        options.format,
        options.quantize,
    )
    print(f"Wrote {options.output}.")
