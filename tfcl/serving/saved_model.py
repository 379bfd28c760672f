"""Writes a SavedModel for inference, which requires only TensorFlow to load."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.storage import export_metadata

_GENERATED_NAMES = ("fingerprint.pb", "saved_model.pb", "variables")


class _ExtractorShardingCallback(tf.train.experimental.ShardingCallback):
    """Writes the extractor's weights to the first shard, and all other variables to a second.

    The first is then identical in every export with this extractor, so runs can hard-link it.
    """

    description = "Writes the extractor's variables to a separate shard."

    def __call__(self, shardable_tensors: Sequence[Any]) -> list[dict[str, Any]]:
        extractor_shard: dict[str, Any] = {}
        other_shard: dict[str, Any] = {}
        for part in sorted(shardable_tensors, key=lambda part: part.checkpoint_key):
            is_extractor = part.checkpoint_key.startswith("extractor/")
            shard = extractor_shard if is_extractor else other_shard
            shard[part.checkpoint_key] = {part.slice_spec: part.tensor}
        return [shard for shard in (extractor_shard, other_shard) if shard]


def write_saved_model(
    directory: Path,
    serve: Callable[[Any], dict[str, tf.Tensor]],
    signatures: list[Any],
    classes: np.ndarray,
    revision: str,
    extractors: Sequence[keras.Model] = (),
    decode: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> None:
    """Exports `serve` atomically.

    Args:
        directory: A directory that is new, is empty or contains an export. The files that a user
            added to an export are kept.
        serve: Maps an input batch to named outputs.
        signatures: The input signatures to trace. The first is the default.
        classes: The labels, in the order of the probability columns.
        revision: The model's revision, for `export_metadata`.
        extractors: The networks whose variables are written to a separate shard.
        decode: Maps image files to an input of `serve`, for the signature `serve_bytes`.
    """
    if Path.cwd().is_relative_to(directory.resolve()):
        raise UserError(
            f"Cannot export to {directory.resolve()}: an export replaces it, and it is or contains "
            "the working directory. Use a subdirectory, such as saved_model."
        )
    if files.list_entries(directory) and not (directory / export_metadata.METADATA_PATH).exists():
        raise UserError(
            f"{directory} contains files that tfcl did not export. Choose a new or empty directory."
        )
    module = tf.Module()
    module.serve = tf.function(lambda x: serve(x), autograph=False)
    traces = [module.serve.get_concrete_function(signature) for signature in signatures]
    module.classes = tf.function(lambda: tf.constant(classes), input_signature=[], autograph=False)
    list_classes = tf.function(lambda: {"classes": module.classes()}, autograph=False)
    serving_signatures = dict.fromkeys(("serving_default", "serve"), traces[0])
    serving_signatures["classes"] = list_classes.get_concrete_function()
    if decode:
        module.serve_bytes = tf.function(
            lambda x: serve(decode(x)), [tf.TensorSpec([None], tf.string, "x")], autograph=False
        )
        serving_signatures["serve_bytes"] = module.serve_bytes.get_concrete_function()
    # Only what prediction reads is tracked: no optimizer state, generator or stored sample.
    variables_by_id = {id(variable): variable for variable in traces[0].variables}
    # The extractor's order is used, since a trace's order differs between exports.
    extractor_ids = [id(variable.value) for model in extractors for variable in model.variables]
    module.extractor = [variables_by_id.pop(key) for key in extractor_ids if key in variables_by_id]
    module.weights = list(variables_by_id.values())
    options = tf.saved_model.SaveOptions(
        experimental_sharding_callback=_ExtractorShardingCallback()
    )
    with files.write_atomically(directory) as temporary_path:
        if directory.exists():  # Keeps user files, such as TF Serving's warm-up requests.
            shutil.copytree(
                directory,
                temporary_path,
                symlinks=True,
                ignore=lambda parent, _: _GENERATED_NAMES if Path(parent) == directory else (),
            )
        try:
            tf.saved_model.save(module, str(temporary_path), serving_signatures, options)
        except tf.errors.OpError as error:  # TensorFlow reports a full disk with this type.
            raise OSError(
                0, error.message.rpartition("; ")[2].partition("\n")[0], str(directory)
            ) from error
        files.write_json(
            temporary_path / export_metadata.METADATA_PATH,
            {"format_version": export_metadata.FORMAT_VERSION, "revision": revision},
        )
