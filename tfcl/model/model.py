"""A fitted model: a preprocessor, a method and a label map. Commands and `Learner` share it."""

import dataclasses
import hashlib
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tfcl.common.errors import UserError, format_list
from tfcl.common.progress import logger
from tfcl.common.seeds import derive_seed
from tfcl.data.dataset import Labelled
from tfcl.data.labels import LabelMap, Similar
from tfcl.methods import get_method_class
from tfcl.methods.interfaces import BaseMethod, ReadsColumns, SupportsFeatureRemap, compute_capacity
from tfcl.methods.task import Stage, Task
from tfcl.model.history import History, StreamEvaluation, TaskRecord
from tfcl.model.predictor import Predictor, compute_log_prior
from tfcl.model.settings import Settings
from tfcl.options import compute_digest
from tfcl.preprocessing.encoders import Encoder
from tfcl.preprocessing.pipeline import Preprocessor
from tfcl.preprocessing.table import TableEncoder
from tfcl.storage.manifest import compute_next_revision

if TYPE_CHECKING:
    import keras

    from tfcl.extractors.extractor import Extractor


@dataclasses.dataclass(frozen=True)
class Model:
    """One revision of a model. An update returns the next one, or raises and changes nothing.

    A method on TensorFlow is updated in place, so after an update only the old model's `predictor`
    remains valid.

    Attributes:
        revision: A digest of the previous revision and of the change. The same updates give the
            same revision, unless one is too small for a fingerprint, by which a directory or an
            export is recognized as an ancestor.
        sample_hashes: uint64 [n, 2], the distinct pairs of a hash from `compute_stored_hashes`
            and a class id, so that no sample is learned twice.
        request_hashes: uint64, of the latest idempotency keys that a server has applied.
        column_flags: The column flags of the last CSV file, which are the next one's defaults.
        predictor: Predicts from this revision.
    """

    settings: Settings
    preprocessor: Preprocessor
    method: BaseMethod[Any]
    revision: str
    labels: LabelMap = dataclasses.field(default_factory=LabelMap)
    history: History = dataclasses.field(default_factory=History)
    sample_hashes: np.ndarray = dataclasses.field(
        default_factory=lambda: np.empty((0, 2), np.uint64)
    )
    request_hashes: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.uint64))
    column_flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    predictor: Predictor = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        log_prior = compute_log_prior(self.settings.training.get_prior_by_label(), self.labels)
        predictor = Predictor(self.preprocessor, self.method.get_snapshot(), self.labels, log_prior)
        object.__setattr__(self, "predictor", predictor)

    @classmethod
    def create_unfitted(
        cls,
        settings: Settings,
        data: Labelled,
        extractor: keras.Model | Extractor | None = None,
        min_capacity: int = 1,
    ) -> tuple[Self, np.ndarray]:
        """Fits only the preprocessor. Returns the model and `preprocessor.encode(data.x)`.

        Args:
            settings: Those of the model.
            data: The first task.
            extractor: Is used instead of the one that `settings` names.
            min_capacity: The number of classes to allocate the method's variables for.
        """
        if settings.options.stores_samples:
            logger.info("%s stores real samples in its model.", settings.training.method)
        if extractor is None:
            settings = dataclasses.replace(
                settings, extractor=settings.extractor.resolve_auto(data.x)
            )
        preprocessor, encoded = Preprocessor.fit(
            data, settings.extractor, settings.options, extractor
        )
        capacity = compute_capacity(min_capacity, settings.options)
        method = create_method(settings, preprocessor, encoded.shape[1:], capacity)
        extractor_digest = preprocessor.compute_extractor_digest()
        revision = compute_digest([settings.compute_digest(), extractor_digest])
        return cls(settings, preprocessor, method, revision), encoded

    @classmethod
    def fit_first_task(
        cls,
        settings: Settings,
        data: Labelled,
        extractor: keras.Model | Extractor | None = None,
        declared_classes: np.ndarray | None = None,
        similar_labels: Similar | None = None,
        min_capacity: int = 0,
        before_update: Callable[[Self, np.ndarray, Labelled], None] | None = None,
    ) -> Self:
        """Is `create_unfitted` and then `fit_task`, but encodes the samples only once."""
        labels, data = _resolve_labels(LabelMap(), data, declared_classes, similar_labels)
        capacity = max(len(labels), min_capacity)
        model, encoded = cls.create_unfitted(settings, data, extractor, capacity)
        if before_update:
            before_update(model, encoded, data)
        return model._fit_encoded(data, encoded, labels)

    def fit_task(
        self,
        data: Labelled,
        declared_classes: np.ndarray | None = None,
        similar_labels: Similar | None = None,
        stream_batch_size: int = 0,
        stage: Stage | None = None,
        before_update: Callable[[Self, np.ndarray, Labelled], None] | None = None,
        is_compared: bool = False,
    ) -> Self:
        """Returns the model after learning a task.

        Args:
            data: Samples of new or known classes.
            declared_classes: Labels to list from now on, which must include those of `data`.
            similar_labels: How to treat a label that nearly equals a known one.
            stream_batch_size: If positive, the samples are learned in order, so many at a time.
            stage: The position in an experiment's protocol.
            before_update: Receives a model that can encode the task but has not learned it, the
                encoded samples, and `data` with the labels that it is learned under.
            is_compared: See `Task`.
        """
        if self.settings.options.single_task and self.history.tasks:
            raise UserError(
                f"{self.settings.training.method} learns all its classes as one task, and would "
                "forget them in a second. Start a new model with all the data, or with a "
                "continual method such as mixture."
            )
        labels, data = _resolve_labels(
            self.labels, data, declared_classes, similar_labels, bool(stream_batch_size)
        )
        model = self._extend_encoder(data)
        encoded = model.preprocessor.encode(data.x)
        if before_update:
            before_update(model, encoded, data)
        return model._fit_encoded(data, encoded, labels, stream_batch_size, stage, is_compared)

    def _extend_encoder(self, data: Labelled) -> Self:
        """Adds the task's categories, and widens the features if the method can follow."""
        encoder = self.preprocessor.encoder.extend(data.x)
        if encoder is self.preprocessor.encoder:
            return self
        if isinstance(self.method, ReadsColumns):
            return self.replace_encoder(encoder)
        can_widen = isinstance(self.method, SupportsFeatureRemap)
        if can_widen and (widened := encoder.ensure_capacity()) != encoder:
            return self.replace_encoder(widened)
        preprocessor = dataclasses.replace(self.preprocessor, encoder=encoder)
        return dataclasses.replace(self, preprocessor=preprocessor)

    def replace_encoder(self, encoder: Encoder) -> Self:
        """Returns the model that would have resulted from encoding all samples with `encoder`."""
        method: Any = self.method
        old_encoder = self.preprocessor.encoder
        if isinstance(method, ReadsColumns) and isinstance(encoder, TableEncoder):
            method = method.change_schema(encoder.schema)
        elif (feature_map := old_encoder.compute_feature_map(encoder)) is not None:
            method = self.require_feature_remap().remap_features(feature_map)
        preprocessor = dataclasses.replace(self.preprocessor, encoder=encoder)
        return dataclasses.replace(self, method=method, preprocessor=preprocessor)

    def require_feature_remap(self) -> SupportsFeatureRemap:
        """Returns the method, or raises `UserError` if it cannot follow a change of encoding."""
        if not isinstance(self.method, SupportsFeatureRemap):
            raise UserError(
                f"{self.settings.training.method} cannot change how a table's columns "
                "are encoded, as this edit requires. The mixture and ncm can."
            )
        return self.method

    def _fit_encoded(
        self,
        data: Labelled,
        encoded: np.ndarray,
        labels: LabelMap,
        stream_batch_size: int = 0,
        stage: Stage | None = None,
        is_compared: bool = False,
    ) -> Self:
        if data.weights is not None and not self.settings.options.reads_columns:
            raise UserError(
                f"{self.settings.training.method} takes no sample weights. The mixture does."
            )
        compute_log_prior(self.settings.training.get_prior_by_label(), labels)  # Validates it.
        tasks = self.history.tasks
        method = self.method.ensure_capacity(len(labels))
        update_index = self.history.count_updates()
        if stream_batch_size and method.by_call:  # Each mini-batch counts as an update.
            update_index = sum(-(-task.sample_count // stream_batch_size) for task in tasks)
        fingerprint = data.compute_fingerprint()
        new_hashes = pair_hashes_with_classes(data, labels)
        started = time.perf_counter()
        task = Task(
            self.preprocessor.scale_encoded(encoded),
            labels.get_class_ids(data.y),
            update_index,
            old_class_count=len(self.labels),
            seed=derive_seed(self.settings.training.seed, "task", self.history.count_updates()),
            stream=stream_batch_size,
            stage=stage,
            weights=data.weights,
            is_compared=is_compared,
        )
        method, report = method.fit_task(task)

        change: Any = fingerprint or secrets.token_hex()
        if data.weights is not None:
            change = [change, hashlib.sha256(data.weights.tobytes()).hexdigest()]
        if labels.declared != self.labels.declared:
            change = [change, labels.declared]
        classes, counts = np.unique(data.y, return_counts=True)
        record = TaskRecord(
            classes=tuple(classes.tolist()),
            class_sample_counts=tuple(counts.tolist()),
            sample_count=len(data),
            step_count=report.steps,
            replayed_sample_count=report.replayed_samples,
            epoch_count=report.epochs,
            figures=report.figures,
            train_seconds=time.perf_counter() - started,
            compile_seconds=report.compile_seconds,
            fingerprint=fingerprint,
            revision=compute_next_revision(self.revision, change),
        )
        hashes = self.sample_hashes
        return dataclasses.replace(
            self,
            preprocessor=self._release_ignored_columns(method),
            method=method,
            revision=record.revision,
            labels=labels,
            history=dataclasses.replace(self.history, tasks=(*tasks, record)),
            sample_hashes=np.vstack([hashes, new_hashes]) if len(new_hashes) else hashes,
        )

    def _release_ignored_columns(self, method: BaseMethod[Any]) -> Preprocessor:
        """Reports the columns that `method` has come to ignore, and makes them optional."""
        encoder = self.preprocessor.encoder
        if not (isinstance(method, ReadsColumns) and isinstance(encoder, TableEncoder)):
            return self.preprocessor
        is_ignored = method.find_ignored_columns()
        names = [
            name
            for name, fields in encoder.feature_slices.items()
            if name not in encoder.optional_names and is_ignored[fields].all()
        ]
        if not names:
            return self.preprocessor
        logger.warning(
            "Ignored for now, since they follow the order of the rows or of the tasks: %s.",
            format_list(names),
        )
        encoder = dataclasses.replace(encoder, optional_names=(*encoder.optional_names, *names))
        return dataclasses.replace(self.preprocessor, encoder=encoder)

    def record_stream_evaluation(self, evaluation: StreamEvaluation) -> Self:
        """Attaches `evaluation` to the last task, so that one atomic save stores both."""
        *earlier_tasks, last_task = self.history.tasks
        tasks = (*earlier_tasks, dataclasses.replace(last_task, stream_evaluation=evaluation))
        return dataclasses.replace(self, history=dataclasses.replace(self.history, tasks=tasks))

    def resolve_labels(self, data: Labelled, similar_labels: Similar | None = None) -> Labelled:
        """Returns `data` with the labels that it would be learned under."""
        return data.replace_labels(
            self.labels.resolve_similar(self.labels.cast_labels(data.y), similar_labels)
        )

    def get_revisions(self) -> frozenset[str]:
        """Returns this revision and all known ancestors."""
        return self.history.get_revisions() | {self.revision}


def create_method(
    settings: Settings, preprocessor: Preprocessor, shape: tuple[int, ...], capacity: int
) -> BaseMethod[Any]:
    """Returns the unfitted method of `settings`, for encoded samples of this `shape`."""
    method_type = get_method_class(settings.training.method)
    encoder = preprocessor.encoder
    method = method_type(settings.options, settings.training, shape, capacity, encoder.output_kind)
    if (
        isinstance(method, ReadsColumns)
        and isinstance(encoder, TableEncoder)
        and not encoder.is_dense
    ):
        return method.change_schema(encoder.schema)
    return method


def _resolve_labels(
    labels: LabelMap,
    data: Labelled,
    declared_classes: np.ndarray | None,
    similar_labels: Similar | None,
    number_in_order: bool = False,
) -> tuple[LabelMap, Labelled]:
    """Returns the label map after a task, and the task with its labels in the map's type."""
    if data.weights is not None and not data.weights.all():
        data = data[data.weights > 0]
    if declared_classes is not None:
        labels = labels.declare_labels(declared_classes)
    y = labels.resolve_similar(labels.cast_labels(data.y), similar_labels)
    if declared_classes is not None and len(undeclared := np.setdiff1d(y, labels.classes)):
        raise UserError(
            f"y has the label {undeclared[:1].item()!r}, which `classes` lacks. Add it there."
        )
    return labels.add_labels(y, in_order=number_in_order), data.replace_labels(y)


def pair_hashes_with_classes(data: Labelled, labels: LabelMap) -> np.ndarray:
    """Returns uint64 [n, 2], the distinct pairs of a non-zero sample hash and a class id."""
    hashes, hash_indices = np.unique(data.compute_stored_hashes(), return_inverse=True)
    pair_codes = np.unique(hash_indices * len(labels) + labels.get_class_ids(data.y))
    hash_indices, class_ids = np.divmod(pair_codes, len(labels))
    pairs = np.column_stack([hashes[hash_indices], class_ids.astype(np.uint64)])
    return pairs[pairs[:, 0] > 0]
