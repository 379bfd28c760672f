"""The public estimator: a scikit-learn classifier that learns task after task."""

import dataclasses
import itertools
import math
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.exceptions import NotFittedError

from tfcl.common.errors import UserError
from tfcl.common.progress import logger
from tfcl.common.seeds import derive_seed
from tfcl.data.conversion import convert_samples, declare_contents
from tfcl.data.dataset import Labelled, convert_weights
from tfcl.data.labels import Label, Similar, convert_labels
from tfcl.data.samples import Kind, Samples
from tfcl.extractors.options import DEFAULT_EPOCHS
from tfcl.methods import COMMON_OPTION_NAMES, METHODS, load_installed_plugins
from tfcl.methods.interfaces import BaseMethod, Generative
from tfcl.model import editing, identity, persistence
from tfcl.model.evaluation import Evaluation
from tfcl.model.explanation import explain_predictions
from tfcl.model.model import Model
from tfcl.model.removal import remove_samples
from tfcl.model.settings import Settings
from tfcl.preprocessing.table import TableEncoder
from tfcl.serving.consistency import save_with_export

if TYPE_CHECKING:
    import keras

    from tfcl.extractors.extractor import Extractor

_CONTENT_PARAMETERS = {"text_columns": "texts", "image_columns": "images"}

type PathLike = str | os.PathLike[str]
# An alias is lazy, so scikit-learn can inspect the constructor without importing TensorFlow.
type ExtractorLike = PathLike | keras.Model | Extractor


class LearnerNotFittedError(UserError, NotFittedError):
    def __init__(self, *_: object) -> None:
        super().__init__("This Learner has learned nothing yet. Call fit or partial_fit first.")


class Learner(ClassifierMixin, TransformerMixin, BaseEstimator):
    """A classifier that learns task after task, without the earlier tasks' data.

    Threads may share it. Updates run one at a time. A prediction never waits for an update, and
    uses the model as of the last completed one.

    Args:
        method: One of `tfcl.methods.METHODS`.
        extractor: A frozen network in front of the method: a value of `--extractor`, or a Keras
            model. It is loaded, or pre-trained, when the first task arrives. By default, texts and
            photos that are given as paths or PIL images get a pretrained one.
        **settings: `seed`, `class_prior`, `scenario`, `schedule_scale`, the extractor's settings
            such as `image_size`, and the method's own options without their prefix. `text_columns`
            and `image_columns` name a DataFrame's columns of texts and of images.

    Raises:
        UserError: For an invalid setting, and from any method for invalid data.

    Examples:
        >>> from sklearn.datasets import load_digits
        >>> x, y = load_digits(return_X_y=True)
        >>> learner = Learner().partial_fit(x[y < 2], y[y < 2])
        >>> learner.partial_fit(x[y == 2], y[y == 2]).classes_
        array([0, 1, 2])
        >>> learner.predict(x[:3])
        array([0, 1, 2])
    """

    def __init__(
        self, method: str = "mixture", *, extractor: ExtractorLike | None = None, **settings: Any
    ) -> None:
        self.method = method
        self.extractor = extractor
        self._parameter_names: tuple[str, ...] = ("method", "extractor")
        self._model: Model | None = None
        self._update_lock = threading.RLock()
        self.set_params(**settings)._create_settings()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns the parameters as they were given, without the settings that were omitted."""
        return {name: getattr(self, name) for name in self._parameter_names}

    def set_params(self, **parameters: Any) -> Self:
        """Sets parameters for the next `fit`, which validates them."""
        for name, value in parameters.items():
            if hasattr(type(self), name) or name.startswith("_"):
                raise UserError(f"{name} is not a setting of a Learner. Remove or rename it.")
            setattr(self, name, value)
        self._parameter_names = tuple(dict.fromkeys((*self._parameter_names, *parameters)))
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """`learner.rank = 4` is `set_params(rank=4)`."""
        super().__setattr__(name, value)
        if name.startswith("_") or name in getattr(self, "_parameter_names", (name,)):
            return
        if name in (*COMMON_OPTION_NAMES, *_CONTENT_PARAMETERS) or any(
            name in e.options.get_names() for e in METHODS.values()
        ):
            self._parameter_names = (*self._parameter_names, name)

    @property
    def classes_(self) -> np.ndarray:
        """The labels so far, sorted, which is the order of `predict_proba`'s columns."""
        return self._get_model().labels.classes.copy()

    @property
    def n_features_in_(self) -> int:
        """The number of values in a sample of the first task."""
        return math.prod(self._get_model().preprocessor.encoder.shape)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column names, if the model was fitted to a table."""
        if not (names := self._get_model().preprocessor.encoder.column_names):
            raise AttributeError("Only a Learner that was fitted to a table has feature_names_in_.")
        return np.array(names, object)

    @property
    def method_(self) -> BaseMethod[Any]:
        """The fitted method, with its layers and variables or its arrays."""
        return self._get_model().method

    @property
    def tasks(self) -> list[dict[str, Any]]:
        """Each learned task's `classes`, `counts`, `samples`, `steps` and `train_seconds`."""
        model = self._model
        return [task.to_config() for task in model.history.tasks] if model else []

    def fit(
        self,
        x: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        similar_labels: Similar | None = None,
    ) -> Self:
        """Discards the model and learns these samples as the first task. See `partial_fit`."""
        with self._update_lock:
            self._fit_first_task(
                self._convert_labelled(x, y, sample_weight=sample_weight), None, similar_labels
            )
        return self

    def partial_fit(
        self,
        x: Any,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        similar_labels: Similar | None = None,
    ) -> Self:
        """Learns one task, of new or known classes. If it raises, nothing has changed.

        Args:
            x: An array [samples, features] or [samples, height, width] with optional channels, a
                DataFrame, or a list of texts, image paths, encoded images or PIL images.
            y: [samples] integers, strings or booleans, or one-hot [samples, classes].
            classes: Labels to list in `classes_` from now on, with probability zero until they
                have samples. It is optional.
            sample_weight: [samples], for the mixture. The first task's mean counts as one sample.
            similar_labels: Whether a new label that differs from another only by case, spaces or
                leading zeros is the "same" class or a "distinct" one. By default it is rejected.

        Examples:
            >>> learner = Learner().partial_fit([[0, 1], [0, 2]], ["cat", "cat"])
            >>> learner.partial_fit([[9, 1], [9, 2]], ["dog", "dog"]).predict([[8, 1]]).tolist()
            ['dog']
        """
        declared = None if classes is None else convert_labels(classes, np.size(classes), "classes")
        with self._update_lock:
            if not self._model:
                self._fit_first_task(
                    self._convert_labelled(x, y, sample_weight=sample_weight),
                    declared,
                    similar_labels,
                )
            elif self._create_settings() != self._fitted_settings:
                raise UserError(
                    "The parameters have changed since the first task. Restore them, or call "
                    "fit to start a new model."
                )
            else:
                data = self._convert_labelled(x, y, self._model.preprocessor.kind, sample_weight)
                self._model = self._model.fit_task(data, declared, _check_similar(similar_labels))
        return self

    def _fit_first_task(
        self, data: Labelled, declared_classes: np.ndarray | None, similar_labels: Similar | None
    ) -> None:
        settings = self._create_settings()
        self._model = Model.fit_first_task(
            settings, data, self._get_network(), declared_classes, _check_similar(similar_labels)
        )
        self._fitted_settings = settings

    def _predict(self, x: Any, top_k: int | None, include_extras: bool) -> dict[str, np.ndarray]:
        predictor = self._get_model().predictor
        return predictor.predict(
            self._convert_samples(x, predictor.preprocessor.kind), top_k, include_extras
        )

    def outputs(self, x: Any) -> dict[str, np.ndarray]:
        """Returns the SavedModel's outputs: `label`, `probabilities` and the method's own."""
        return self._predict(x, top_k=None, include_extras=True)

    def predict(self, x: Any) -> np.ndarray:
        """Returns [samples], the likeliest labels."""
        return self._predict(x, top_k=1, include_extras=False)["label"]

    def predict_proba(self, x: Any) -> np.ndarray:
        """Returns float32 [samples, classes], in the order of `classes_`."""
        return self._predict(x, top_k=None, include_extras=False)["probabilities"]

    def score(self, x: Any, y: ArrayLike, sample_weight: np.ndarray | None = None) -> float:
        """Returns the accuracy. A sample of an unknown class counts as an error."""
        predicted = self.predict(x)
        expected = self._get_model().labels.cast_labels(convert_labels(y, len(predicted)))
        return float(np.average(predicted == expected, weights=sample_weight))

    def evaluate(
        self, x: Any, y: ArrayLike, *, similar_labels: Similar | None = None
    ) -> dict[str, Any]:
        """Returns the content of `evaluation.json`: `accuracy`, `log_loss`, `auroc` and more.

        Samples of unknown classes are excluded, and counted in `unknown_samples`.
        """
        model = self._get_model()
        data = self._convert_labelled(x, y, model.preprocessor.kind)
        evaluation = Evaluation.from_predictor(
            model.predictor, data, _check_similar(similar_labels)
        )
        if (is_learned := identity.find_learned_samples(model, data)).any():
            logger.warning(identity.describe_learned_samples(data, is_learned))
        return evaluation.create_summary(int(is_learned.sum()))

    def explain(self, x: Any) -> pd.DataFrame:
        """Returns each column's contribution to the log-odds of each row's predicted label.

        Examples:
            >>> import pandas as pd
            >>> x = pd.DataFrame({"mass": [1, 2, 3, 7, 8, 9], "age": [4, 6, 5, 6, 4, 5]})
            >>> Learner().fit(x, list("aaabbb")).explain(x[:1]).idxmax(axis=1).tolist()
            ['mass']
        """
        predictor = self._get_model().predictor
        samples = self._convert_samples(x, predictor.preprocessor.kind)
        names, contributions = explain_predictions(predictor, samples)
        index = x.index if isinstance(x, pd.DataFrame) else None
        return pd.DataFrame(contributions, index, names)

    def transform(self, x: Any) -> np.ndarray:
        """Returns float32 [samples, features], extracted and scaled as the method receives them."""
        preprocessor = self._get_model().preprocessor
        return preprocessor.transform(self._convert_samples(x, preprocessor.kind))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Returns a name for each column of `transform`'s result."""
        model = self._get_model()
        encoder = model.preprocessor.encoder
        if isinstance(encoder, TableEncoder) and not encoder.is_dense:
            return np.array(encoder.schema.names, object)
        return np.array([f"learner{index}" for index in range(model.method.size)], object)

    def sample(self, count: int, seed: int = 0) -> np.ndarray:
        """Returns `count` generated samples in the data's shape and range.

        Behind an extractor, they are features.
        """
        with self._update_lock:
            model = self._get_model()
            method = model.method
            training = model.settings.training
            if not isinstance(method, Generative):
                raise UserError(
                    f"{training.method} is not generative. Use mixture, ar, dgr, mir, bir or ltp."
                )
            if model.preprocessor.kind == "table":
                raise UserError("A model of a table cannot draw rows. Fit it to arrays for that.")
            if count < 1:
                raise UserError(f"count must be at least 1, but is {count}.")
            key = method.create_key(derive_seed(training.seed, "sample", seed))
            samples = np.asarray(method.sample(count, key))
        shape = model.preprocessor.encoder.shape if method.kind == "image" else method.shape
        return model.preprocessor.scaling.inverse_transform(samples).reshape(count, *shape)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes all that is needed to continue learning, and refreshes the export there, if any.

        Args:
            folder: A directory that is new, empty, or contains an earlier revision of this model.
            overwrite: Whether to replace any other model too.

        Examples:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     Learner().fit([[0], [1], [8], [9]], [0, 0, 1, 1]).save(directory)
            ...     Learner.load(directory).predict([[7]])
            array([1])
        """
        with self._update_lock:
            save_with_export(self._get_model(), Path(folder).expanduser(), overwrite)

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Loads the model in a model's directory or in a run's."""
        load_installed_plugins()
        model = persistence.load_model(Path(folder).expanduser())
        parameters = model.settings.get_non_defaults()
        encoder = model.preprocessor.encoder
        for parameter, kind in _CONTENT_PARAMETERS.items():
            if names := [name for name, k in encoder.column_kinds.items() if k == kind]:
                parameters[parameter] = names
        if encoder.extractors:  # So that a clone needs no hub or file. That of images sorts first.
            extractor = encoder.extractors[min(encoder.extractors)]
            name = model.settings.extractor.extractor
            parameters["extractor"] = dataclasses.replace(extractor, name=name)
        elif model.preprocessor.kind == "image":
            parameters["extractor"] = "none"
        if parameters["scenario"] == model.settings.options.scenarios[0]:
            del parameters["scenario"]
        learner = cls(**parameters)
        learner._model = model
        learner._fitted_settings = learner._create_settings()
        return learner

    def export(
        self, path: PathLike, format: str | None = None, quantize: str | None = None
    ) -> None:
        """Writes the model for serving. It replaces an earlier export, but not added files.

        Args:
            path: The directory of a SavedModel, or the file of another format.
            format: "saved_model", "litert" or "onnx". By default, the suffixes .tflite and .onnx
                select the last two.
            quantize: "int8" stores the large weights of the last two as 8-bit integers.
        """
        from tfcl.serving.export import export_model

        with self._update_lock:
            export_model(self._get_model(), Path(path).expanduser(), format, quantize)

    def remove(
        self,
        x: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        similar_labels: Similar | None = None,
    ) -> Self:
        """Subtracts samples that were learned with these labels and weights.

        A class that loses all its samples is forgotten. If it raises, nothing has changed.

        Examples:
            >>> learner = Learner().fit([[0], [1], [2], [9], [8], [9]], list("aaaabb"))
            >>> learner.remove([[9]], ["a"]).tasks[0]["counts"]
            [3, 2]
        """
        with self._update_lock:
            model = self._get_model()
            data = self._convert_labelled(x, y, model.preprocessor.kind, sample_weight)
            self._model = remove_samples(model, data, _check_similar(similar_labels))
        return self

    def forget(self, labels: Iterable[Label]) -> Self:
        """Removes these classes, with their statistics, names and digests.

        Examples:
            >>> learner = Learner().fit([[0], [1], [5], [6], [9]], ["a", "a", "b", "b", "c"])
            >>> learner.forget(["b"]).relabel({"c": "z"}).classes_.tolist()
            ['a', 'z']
        """
        with self._update_lock:
            self._model = editing.forget_classes(self._get_model(), labels)
        return self

    def relabel(
        self, names: Mapping[Label, Label], *, similar_labels: Similar | None = None
    ) -> Self:
        """Renames classes simultaneously. Those that end with the same label are joined."""
        with self._update_lock:
            model = self._get_model()
            self._model = editing.relabel_classes(model, names, _check_similar(similar_labels))
        return self

    def drop_columns(self, names: Iterable[str]) -> Self:
        """Stops using these columns of a table. Later tables may have them or not."""
        with self._update_lock:
            self._model = editing.drop_columns(self._get_model(), names)
        return self

    def merge(self, other: Learner, *, similar_labels: Similar | None = None) -> Self:
        """Adds the statistics of `other`, which was fitted to other samples and is not changed."""
        if not isinstance(other, Learner):
            raise UserError(f"other must be a Learner, as from Learner.load, but is {other!r}.")
        # One global order prevents deadlocks.
        first_lock, second_lock = sorted((self._update_lock, other._update_lock), key=id)
        with first_lock, second_lock:
            self._model = editing.merge_models(
                self._get_model(), other._get_model(), _check_similar(similar_labels)
            )
        return self

    def _get_model(self) -> Model:
        if not self._model:
            raise LearnerNotFittedError
        return self._model

    def _convert_samples(self, x: Any, expected_kind: Kind | None) -> Samples:
        content_kinds: dict[str, Any] = {}
        for parameter, kind in _CONTENT_PARAMETERS.items():
            names = getattr(self, parameter, None)
            names = [names] if isinstance(names, str) else [] if names is None else names
            content_kinds |= dict.fromkeys(map(str, names), kind)
        return convert_samples(declare_contents(x, content_kinds, expected_kind), expected_kind)

    def _convert_labelled(
        self,
        x: Any,
        y: ArrayLike,
        expected_kind: Kind | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Labelled:
        _check_index_order(x, y, sample_weight)
        samples = self._convert_samples(x, expected_kind)
        weights = convert_weights(sample_weight, len(samples), "sample_weight")
        return Labelled(samples, convert_labels(y, len(samples)), weights)

    def _get_network(self) -> keras.Model | Extractor | None:
        """Returns the `extractor` parameter if it is a network, and not a name or a path."""
        if self.extractor is None or isinstance(self.extractor, str | os.PathLike):
            return None

        import keras

        from tfcl.extractors.extractor import Extractor

        return self.extractor if isinstance(self.extractor, keras.Model | Extractor) else None

    def _create_settings(self) -> Settings:
        """Validates the parameters."""
        load_installed_plugins()
        name = self.extractor
        if network := self._get_network():
            name = network.name
            # A user's Keras model must not be mistaken for one that tfcl pre-trained on the data.
            if name in DEFAULT_EPOCHS and not dataclasses.is_dataclass(network):
                name = f"own_{name}"
        keywords = {k: v for k, v in self.get_params().items() if k not in _CONTENT_PARAMETERS}
        return Settings.from_keywords(keywords | {"extractor": name or "auto"})

    def __sklearn_is_fitted__(self) -> bool:
        return self._model is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        with self._update_lock:
            state = {name: value for name, value in vars(self).items() if name != "_update_lock"}
            if model := self._model:
                state["_model"] = (persistence.convert_to_checkpoint(model), model.history)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        load_installed_plugins()
        self.__dict__.update(state, _update_lock=threading.RLock())
        if state["_model"]:
            checkpoint, history = state["_model"]
            model = persistence.convert_from_checkpoint(checkpoint)
            self._model = dataclasses.replace(model, history=history)

    def __repr__(self) -> str:
        arguments = (f"{k}={v!r}" for k, v in self.get_params().items() if v is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"


def _check_similar(similar_labels: Similar | None) -> Similar | None:
    if similar_labels not in (None, *get_args(Similar)):
        raise UserError(f'similar_labels must be "same" or "distinct", but is {similar_labels!r}.')
    return similar_labels


def _check_index_order(*inputs: Any) -> None:
    """Rejects pandas objects whose indexes have the same labels in different orders.

    pandas would match their rows by label and NumPy by position, so either may be meant.
    """
    indexes = [value.index for value in inputs if isinstance(value, pd.Series | pd.DataFrame)]
    for first, index in itertools.pairwise(indexes):
        if not index.equals(first) and len(index) == len(first) and index.isin(first).all():
            raise UserError(
                "x and y have the same index labels in different orders. Pass y.loc[x.index] to "
                "match rows by label, or y.to_numpy() to match them by position."
            )
