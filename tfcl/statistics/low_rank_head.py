"""Class scores under mixtures of heavy-tailed, low-rank Gaussians, for either backend."""

import dataclasses
import functools
from typing import Any

from tfcl.backend import Array, Backend, Segments

_MIN_SQUARED_DISTANCE = 1e-5  # Per feature. It bounds the logarithm of a distance.


@dataclasses.dataclass(frozen=True)
class LowRankHead:
    """Scores C classes from N features, with K components and R directions in S submodels.

    With z = (x[feature_indices] − origin)·whitener, P_k the directions of component k, and ν the
    degrees of freedom:

        e_k     = bias_k − ½·log(‖z − μ_k‖² − ‖P_k(z − μ_k)‖²)
        score_c = Σ_s weight_s·log Σ_{k in submodel s of c} exp(ν·e_k) / ν + direction_c·z/‖z‖

    The order of the fields is that of the stored weights of `tfcl.layers.LowRankMixture`.

    Attributes:
        feature_indices: [N], the selected input features.
        origin: [N].
        whitener: [N, N], or [N] if features are only scaled.
        means: [K, N], μ_k in whitened coordinates.
        directions: [R, N + 1], the rows (P_k, −P_k·μ_k), so that one product gives P_k(z − μ_k).
        component_indices: [R], each direction's component, ascending. Each has at least one.
        biases: [K].
        class_indices: [K], each component's class plus C times its submodel, ascending.
        submodel_weights: [S].
        class_directions: [C, N].
        degrees_of_freedom: A scalar. The larger it is, the more a class's best component dominates.
    """

    feature_indices: Array
    origin: Array
    whitener: Array
    means: Array
    directions: Array
    component_indices: Array
    biases: Array
    class_indices: Array
    submodel_weights: Array
    class_directions: Array
    degrees_of_freedom: Array

    def compute_scores(self, x: Array, xp: Backend, distance_dtype: Any = None) -> Array:
        """Maps [batch, inputs] to [batch, C], in the type of `x`.

        Args:
            x: The samples.
            xp: The backend.
            distance_dtype: The type of ‖z − μ‖², whose expansion cancels large terms. By default
                the backend's accumulation type.
        """
        dtype = self.means.dtype
        if self.feature_indices.shape[0] != x.shape[1]:
            x = xp.take(x, self.feature_indices, axis=1)
        precise_dtype = x.dtype if x.dtype == "float64" else dtype
        z = xp.astype(xp.astype(x, precise_dtype) - xp.astype(self.origin, precise_dtype), dtype)
        z = z * self.whitener if len(self.whitener.shape) == 1 else z @ self.whitener

        # From here on samples are columns, because sums over rows are the faster ones.
        distance_dtype = distance_dtype or xp.get_accumulation_dtype()
        precise_z = xp.astype(z, distance_dtype)
        precise_means = xp.astype(self.means, distance_dtype)
        squared_norms = xp.sum_squares(precise_z)
        distances = xp.sum_squares(precise_means)[:, None] + squared_norms
        distances -= 2 * xp.multiply_transposed(precise_means, precise_z)
        projections = xp.multiply_transposed(self.directions, xp.append_column(z, 1))
        projections *= projections
        distances = xp.astype(distances, dtype) - xp.sum_segments(projections, self._components)
        # A sample whose squared norm overflows is equally far from every component.
        max_distance = xp.get_max_value(dtype)
        distances = xp.where(distances < max_distance, xp.maximum(distances, 0), max_distance)
        distances += _MIN_SQUARED_DISTANCE * self.means.shape[1]
        scores = self._pool_components(self.biases[:, None] - xp.log(distances) / 2, xp)

        cosines = xp.multiply_transposed(self.class_directions, z)
        cosines /= xp.astype(xp.sqrt(squared_norms + 1e-12), dtype)
        return xp.transpose(xp.astype(scores + cosines, x.dtype))

    def _pool_components(self, energies: Array, xp: Backend) -> Array:
        """Maps e_k, [K, batch], to the first term of score_c, [C, batch]."""
        if self._classes.count < self.means.shape[0]:
            maxima = xp.max_segments(energies, self._classes)
            energies -= xp.take(maxima, self.class_indices, axis=0)
            sums = xp.sum_segments(xp.exp(self.degrees_of_freedom * energies), self._classes)
            energies = maxima + xp.log(sums) / self.degrees_of_freedom
        submodel_count = self.submodel_weights.shape[0]
        if submodel_count == 1:
            return energies
        by_submodel = xp.reshape(energies, (submodel_count, self.class_directions.shape[0], -1))
        return xp.sum(self.submodel_weights[:, None, None] * by_submodel, axis=0)

    @functools.cached_property
    def _components(self) -> Segments:
        return Segments(self.component_indices, self.means.shape[0])

    @functools.cached_property
    def _classes(self) -> Segments:
        segment_count = self.submodel_weights.shape[0] * self.class_directions.shape[0]
        return Segments(self.class_indices, segment_count)
