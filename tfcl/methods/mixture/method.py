"""The adiabatic mixture: classes share a budget of low-rank Gaussians."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tfcl.backend import numpy_backend
from tfcl.backend.transforms import apply_signed_power
from tfcl.common.errors import UserError
from tfcl.data.schema import Schema
from tfcl.methods.array_method import ArrayMethod
from tfcl.methods.interfaces import Editable, Generative, ReadsColumns, Removable
from tfcl.methods.mixture import edits, removal, replay, typicality
from tfcl.methods.mixture.component_inputs import compute_schema_map, list_feature_columns
from tfcl.methods.mixture.estimator import MixtureEstimator
from tfcl.methods.mixture.learning import TaskLearner
from tfcl.methods.mixture.options import MixtureOptions
from tfcl.methods.mixture.scorers import MixtureScorer, TypicalityScorer
from tfcl.methods.mixture.state import MixtureState
from tfcl.methods.task import Report, Task
from tfcl.statistics.clustering import MIN_PRIVATE_SAMPLES, Clustering
from tfcl.statistics.components import remap_component
from tfcl.statistics.whitening import MAX_WHITENED_FEATURES

# An array has the heads of a table up to these sizes. Beyond, they cost much and gain little.
_MAX_NARROW_FEATURES = 200
_MAX_NARROW_CLASSES = 128
_REFERENCE_POOL_SIZE = 1000


class AdiabaticMixture(
    ArrayMethod[MixtureOptions, MixtureState], Generative, Editable, ReadsColumns, Removable
):
    """Each class is a few components, which hold the moments of that class's samples only.

    Old components are merged, preserving their moments, to free the budget for new classes. A
    table or a narrow array has further heads. The first prediction after an update derives the
    scorer, in which a calibrator combines the heads.
    """

    separable = True

    def create_state(self) -> MixtureState:
        if self.options.whitening and self.size > MAX_WHITENED_FEATURES:
            raise UserError(
                f"The mixture whitens up to {MAX_WHITENED_FEATURES} features, but a sample has "
                f"{self.size}. Leave `whitening` at its default, or use fewer features."
            )
        return MixtureState.create_empty()

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema.from_width(self.size)

    @functools.cached_property
    def estimator(self) -> MixtureEstimator:
        is_image = self.kind == "image"
        width = len(list_feature_columns(self.schema)) if self.kind == "table" else self.size
        class_prior = self.training.class_prior
        return MixtureEstimator(
            self.options,
            Clustering(min(self.options.rank, width), is_image, width),
            power=self.options.power or (0.5 if is_image else 1.0),
            is_table=self.kind == "table",
            has_empirical_prior=class_prior == "empirical"
            or (class_prior == "auto" and self.kind == "table"),
        )

    def _has_column_heads(self, class_count: int) -> bool:
        is_small = self.size <= _MAX_NARROW_FEATURES and class_count <= _MAX_NARROW_CLASSES
        return self.kind == "table" or (self.kind == "vector" and is_small)

    def learn(self, task: Task) -> Report:
        if self._has_column_heads(task.class_count) != bool(self.state.columns):
            columns = None
            if not self.state.columns:
                columns = edits.create_columns(self.state, self.schema, self.estimator)
            self.state = self.state.reset_columns(columns)
        generator = np.random.default_rng(task.seed)
        estimator = self.estimator
        if task.is_compared:
            clustering = dataclasses.replace(
                estimator.clustering, min_group_size=MIN_PRIVATE_SAMPLES
            )
            estimator = dataclasses.replace(estimator, clustering=clustering)
        learner = TaskLearner(estimator, self.state, generator, self.get_mixture_scorer)
        self.state = learner.learn_task(task)
        return Report(steps=len(np.unique(task.y)))

    def remove_task(self, task: Task) -> Self:
        return self.replace_state(removal.remove_rows(self.state, task, self.estimator))

    def get_mixture_scorer(self) -> MixtureScorer:
        assert isinstance(self.scorer, MixtureScorer)
        return self.scorer

    def change_schema(self, schema: Schema) -> Self:
        if schema == self.schema and self.state.classes:
            return self
        changed = self.create_unfitted((len(schema),), self.capacity)
        changed.schema = schema
        if columns := self.state.columns:
            feature_map = compute_schema_map(self.schema, schema)
            classes = self.state.classes
            if feature_map.shape != (feature_map.nnz,) * 2 or not feature_map.diagonal().all():
                classes = [
                    tuple(remap_component(c, feature_map) for c in components)
                    for components in classes
                ]
            changed.state = self.state.replace(
                classes=classes, columns=columns.change_schema(schema)
            )
        return changed

    def count_levels(self, class_ids: np.ndarray) -> np.ndarray:
        assert self.state.columns is not None
        return self.state.columns.level_weights[:, class_ids].sum(axis=1)

    def find_ignored_columns(self) -> np.ndarray:
        columns = self.state.columns
        if not columns:
            return np.zeros(self.size, bool)
        return columns.find_ignored_columns() & columns.find_varying_columns()

    def create_reference_rows(self, count: int) -> np.ndarray:
        generator = np.random.default_rng(0)
        if columns := self.state.columns:
            counts = np.ceil(
                _REFERENCE_POOL_SIZE * columns.class_weights / columns.class_weights.sum()
            )
            pool = replay.draw_rows(columns, counts.astype(int), generator).x
        else:
            pool = self.sample(_REFERENCE_POOL_SIZE, self.create_key(0))
        quantile_indices = ((np.arange(count) + 0.5) / count * len(pool)).astype(int)
        return generator.permuted(np.sort(pool, axis=0)[quantile_indices], axis=0)

    def create_unfitted(self, shape: tuple[int, ...], capacity: int) -> Self:
        method = super().create_unfitted(shape, capacity)
        if shape == self.shape:
            method.schema = self.schema
        return method

    def absorb(self, other: Self, targets: np.ndarray) -> None:
        self.state = edits.absorb_state(self.state, other.state, targets, self.estimator)

    def settle(self) -> None:
        self.state = edits.settle_state(self.state, self.estimator)

    def create_scorer(self) -> MixtureScorer:
        return self.estimator.derive_scorer(self.state)

    def create_full_scorer(self) -> TypicalityScorer:
        scorer = self.get_mixture_scorer()
        synthetic_scores = typicality.score_synthetic_samples(
            scorer, self.state.classes, self.estimator.clustering
        )
        quantiles = typicality.compute_quantiles(synthetic_scores, self.state.typicality_scores)
        return TypicalityScorer.from_quantiles(scorer, quantiles)

    def sample(self, count: int, key: np.ndarray) -> np.ndarray:
        """Varies only along the components' factors, without the shared noise."""
        generator = np.random.default_rng(key)
        classes = self.state.classes
        samples = np.empty((count, self.size), np.float32)
        for row_index, class_id in enumerate(generator.integers(len(classes), size=count)):
            counts = np.array([component.sample_count for component in classes[class_id]])
            component = classes[class_id][generator.choice(len(counts), p=counts / counts.sum())]
            latent = generator.standard_normal(len(component.factors))
            latent /= np.sqrt(component.sample_count)
            samples[row_index] = component.mean + latent @ component.factors
        samples = apply_signed_power(samples, 1 / self.estimator.power, numpy_backend)
        return samples.clip(0, 1) if self.kind == "image" else samples

    def get_class_count(self) -> int:
        return len(self.state.classes)

    def get_state(self) -> dict[str, np.ndarray]:
        return self.state.to_arrays()

    def set_state(self, state: Mapping[str, Any]) -> None:
        feature_count = self.estimator.clustering.feature_count
        self.state = MixtureState.from_arrays(state, self.schema, feature_count, self.options.rank)
