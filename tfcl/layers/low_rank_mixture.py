"""The adiabatic mixture's head as a Keras layer."""

import dataclasses
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfcl.backend import tensorflow_backend
from tfcl.statistics.low_rank_head import LowRankHead
from tfcl.storage.migrations.config import migrate_low_rank_mixture_config

_WEIGHT_NAMES = tuple(field.name for field in dataclasses.fields(LowRankHead))


@keras.saving.register_keras_serializable("tfcl")
class LowRankMixture(keras.Layer):
    """Maps [batch, inputs] to [batch, classes] scores, by the formula of `LowRankHead`.

    `holding` creates one from a fitted head, such as `learner.method_.scorer.head`.

    Args:
        component_count: The number of components, over all classes and submodels.
        direction_count: The number of directions, over all components.
        class_count: The number of outputs.
        feature_count: The number of selected inputs. By default, all.
        submodel_count: The number of mixtures per class, whose scores are averaged.
        is_whitened: Whether the whitener is a matrix, and not one scale per feature.
        precision: The type of the weights and their products.
        distance_precision: The type of ‖z − μ‖², whose expansion cancels large terms. A GPU
            multiplies float32 with 10 bits, and that setting is not part of an export.
    """

    def __init__(
        self,
        *,
        component_count: int,
        direction_count: int,
        class_count: int,
        feature_count: int | None = None,
        submodel_count: int = 1,
        is_whitened: bool = False,
        precision: str = "float32",
        distance_precision: str = "float64",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.component_count = component_count
        self.direction_count = direction_count
        self.class_count = class_count
        self.feature_count = feature_count
        self.submodel_count = submodel_count
        self.is_whitened = is_whitened
        self.precision = precision
        self.distance_precision = distance_precision

    @classmethod
    def holding(cls, head: LowRankHead, **options: Any) -> Self:
        """Returns a built layer with the weights of `head`. `options` go to the constructor."""
        layer = cls(
            component_count=len(head.means),
            direction_count=len(head.directions),
            class_count=len(head.class_directions),
            feature_count=len(head.feature_indices),
            submodel_count=len(head.submodel_weights),
            is_whitened=head.whitener.ndim == 2,
            **{"precision": head.means.dtype.name} | options,
        )
        layer.build((None, None))
        layer._assign_head(head)
        return layer

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(migrate_low_rank_mixture_config(config))

    def build(self, input_shape: tuple[Any, ...]) -> None:
        feature_count = self.feature_count or input_shape[-1]
        # The initial head is valid: its indices are ascending, and no segment is empty.
        initial_head = LowRankHead(
            feature_indices=np.arange(feature_count),
            origin=np.zeros(feature_count),
            whitener=np.eye(feature_count) if self.is_whitened else np.ones(feature_count),
            means=np.zeros((self.component_count, feature_count)),
            directions=np.zeros((self.direction_count, feature_count + 1)),
            component_indices=_create_segment_ids(self.direction_count, self.component_count),
            biases=np.zeros(self.component_count),
            class_indices=_create_segment_ids(
                self.component_count, self.submodel_count * self.class_count
            ),
            submodel_weights=np.ones(self.submodel_count),
            class_directions=np.zeros((self.class_count, feature_count)),
            degrees_of_freedom=np.ones(()),
        )
        for name in _WEIGHT_NAMES:
            dtype = "int32" if name.endswith("_indices") else self.precision
            shape = getattr(initial_head, name).shape
            self.add_weight(shape, "zeros", dtype, trainable=False, autocast=False, name=name)
        self._assign_head(initial_head)

    def _assign_head(self, head: LowRankHead) -> None:
        for name, weight in zip(_WEIGHT_NAMES, self.weights, strict=True):
            weight.assign(np.asarray(getattr(head, name), weight.dtype))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        head = LowRankHead(*map(tf.convert_to_tensor, self.weights))
        return head.compute_scores(x, tensorflow_backend, self.distance_precision)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (input_shape[0], self.class_count)


def _create_segment_ids(element_count: int, segment_count: int) -> np.ndarray:
    """Returns [element_count] ascending ids that divide the elements evenly into segments."""
    return np.arange(element_count) * segment_count // element_count
