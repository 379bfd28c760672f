"""Extractors as Keras models: loading, saving and copying them safely."""

import tempfile
from pathlib import Path

import keras

import tfcl.layers  # noqa: F401  Registers the layers that stored extractors may contain.
from tfcl.common.errors import UserError, summarize_error


def load_keras_file(path: Path) -> keras.Model:
    if not path.is_file():
        raise UserError(f"The extractor {path} does not exist. Pass the path of a .keras file.")
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises many types for a file it cannot rebuild.
        raise UserError(
            f"Cannot load the extractor {path} ({summarize_error(error)}). Save it with "
            "model.save, without Lambda layers; a keras-hub backbone needs tfcl's `pretrained` "
            "extra."
        ) from error
    if len(getattr(model, "inputs", None) or ()) != 1 or len(model.outputs) != 1:
        raise UserError(
            f"The extractor {path} must be a built model with one input and one output."
        )
    return model


def save_keras_file(model: keras.Model, path: Path) -> None:
    """Saves `model`, and raises `UserError` if the file cannot be loaded.

    The error is thus reported while the training data is still available.
    """
    model.save(path)
    try:
        load_keras_file(path)
    except UserError as error:
        cause = summarize_error(error.__cause__ or error)
        raise UserError(
            f"Cannot save the extractor, since the saved file fails to load ({cause}). "
            "Replace Lambda layers, and register custom layers with Keras."
        ) from error


def copy_model(model: keras.Model) -> keras.Model:
    """Returns a deep copy, which further training of `model` does not affect."""

    def clone_layer(layer: keras.Operation) -> keras.Operation:
        if not getattr(layer, "weights", None):
            return layer
        if isinstance(layer, keras.Model) and type(layer).__module__.startswith("keras."):
            # Unlike `from_config`, this does not deserialize the model's Lambda layers.
            return keras.models.clone_model(layer, clone_function=clone_layer)
        return layer.from_config(layer.get_config())

    try:
        clone = clone_layer(model)
        # Only loading from a file refreshes the derived state of layers such as Normalization.
        with tempfile.TemporaryDirectory() as directory:
            weights_path = Path(directory, "model.weights.h5")
            model.save_weights(weights_path)
            clone.load_weights(weights_path)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot copy the extractor ({summarize_error(error)}). Implement get_config in its "
            "custom layers."
        ) from error
    return clone
