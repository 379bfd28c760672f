"""The samples of a run's tasks, raw or as cached features, in each task's views."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from tfcl.data.arrays import Arrays
from tfcl.data.dataset import Dataset, Labelled
from tfcl.data.samples import Samples, Shape, SupportsExtract, concatenate_batches
from tfcl.data.units import Units
from tfcl.experiment.plan import Plan, check_test_samples, hold_out_test_set
from tfcl.experiment.protocols import TaskPlan, plan_tasks
from tfcl.experiment.settings import Experiment
from tfcl.experiment.views import IDENTITY_VIEW, View
from tfcl.extractors import cache
from tfcl.extractors.extractor import Extractor

_EXTRACTION_BATCH_SIZE = 1024  # The number of transformed images in memory at a time.


@dataclasses.dataclass(frozen=True)
class CachedSamples(Arrays):
    """Precomputed features that a model accepts as raw samples, without running its extractor.

    Attributes:
        raw: Raw samples of the same data set, from which the units are inferred.
    """

    raw: Samples

    def compute_features(self, extractor: SupportsExtract) -> np.ndarray:
        return self.values

    def get_input_shape(self, default_shape: Shape) -> Shape:
        return default_shape

    def infer_units(self) -> Units | None:
        return self.raw.infer_units()

    def check_units(self, units: Units) -> None:
        """Does nothing, because all tasks come from one data set and so have the same units."""

    @classmethod
    def from_features(cls, features: Samples, raw: Samples) -> Self:
        return cls(features.load(features.get_native_shape()), raw.kind, raw)


class TaskSamples:
    """Loads each task's samples. The constructor pre-trains the extractor if it is not cached.

    Attributes:
        extractor: The extractor that a model of these samples must use, if any.
        tasks: The tasks, in training order.
    """

    def __init__(self, experiment: Experiment, plan: Plan, slow_hint: str = "") -> None:
        protocol = experiment.protocol
        self._image_size = plan.extractor.image_size
        self._has_views = bool(protocol.domains or protocol.views)
        self.extractor: Extractor | None = None
        raw = plan.dataset
        inputs = raw  # The model's inputs in the identity view: raw samples or cached features.
        if plan.extractor.extractor != "none" and raw.train.x.kind != "table":
            pretraining_set, raw = cache.split_pretraining_set(raw, plan.extractor)
            self._cache_directory = cache.ensure_cached_features(
                plan.pretraining_set or pretraining_set,
                raw,
                plan.extractor,
                experiment.data.directory,
                slow_hint,
            )
            features, self.extractor = cache.read_features(self._cache_directory)
            inputs = _wrap_features(features, raw)
        if protocol.validate:
            inputs = hold_out_test_set(inputs)
            raw = hold_out_test_set(raw) if self._has_views else inputs
        assert raw.test is not None and inputs.test is not None
        check_test_samples(plan.split, inputs.test, protocol)
        self._raw_train = raw.train
        self._raw_test = raw.test
        self._train_inputs = inputs.train
        self._test_inputs = inputs.test
        self._test_sets_by_view: dict[View, Labelled] = {}
        seed = experiment.model.training.seed
        self.tasks = plan_tasks(protocol, plan.split, inputs.train.y, seed)

    def load_training_set(self, tasks: Sequence[TaskPlan]) -> Labelled:
        """Returns the training samples of all `tasks`, in all their views."""
        rows_by_view = collections.defaultdict(list)
        for task in tasks:
            for view in task.views:
                rows_by_view[view].append(task.rows)
        parts = [
            self._apply_view(
                view, self._raw_train, self._train_inputs, np.sort(np.concatenate(rows))
            )
            for view, rows in rows_by_view.items()
        ]
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([part.x.load(part.x.get_native_shape()) for part in parts])
        x = dataclasses.replace(parts[0].x, values=values)  # type: ignore[type-var]
        return Labelled(x, np.concatenate([part.y for part in parts]))

    def load_test_set(self, view: View) -> Labelled:
        """Returns the test samples of all classes in `view`. The result is cached."""
        if view not in self._test_sets_by_view:
            self._test_sets_by_view[view] = self._apply_view(
                view, self._raw_test, self._test_inputs, slice(None)
            )
        return self._test_sets_by_view[view]

    def _apply_view(
        self, view: View, raw: Labelled, inputs: Labelled, rows: np.ndarray | slice
    ) -> Labelled:
        """Returns `raw[rows]` in `view`, as features if there is an extractor.

        If the protocol has views, the samples are always arrays, so that they can be concatenated.
        """
        extractor = self.extractor
        train_x = self._raw_train.x
        if view == IDENTITY_VIEW and (extractor or not self._has_views):
            return inputs[rows]
        subset = raw[rows]
        if not extractor:
            values = subset.x.load(train_x.get_native_shape(self._image_size))
            return Labelled(Arrays(view.transform(values), train_x.kind), subset.y)

        def extract_features() -> np.ndarray:
            shape = train_x.resolve_shape(extractor.accepted_shape, extractor.shape)
            batches = (
                Arrays(view.transform(batch), train_x.kind)
                for batch in extractor.prepare_samples(subset.x).iterate_batches(
                    shape, _EXTRACTION_BATCH_SIZE
                )
            )
            return concatenate_batches(
                map(extractor.extract, batches), len(subset), "Extracting features"
            )

        cache_key = repr(view).encode() + subset.x.compute_hashes().tobytes()
        features = cache.ensure_cached_view(self._cache_directory, cache_key, extract_features)
        return Labelled(CachedSamples(features, train_x.kind, train_x), subset.y)


def _wrap_features(features: Dataset, raw: Dataset) -> Dataset:
    """Returns `features` as `CachedSamples`, which a model with their extractor treats as `raw`."""

    def wrap_subset(subset: Labelled) -> Labelled:
        return Labelled(CachedSamples.from_features(subset.x, raw.train.x), subset.y)

    assert features.test is not None
    return Dataset(raw.source, wrap_subset(features.train), wrap_subset(features.test))
