"""The one migration that needs both a preprocessor and a method: a format 2 mixture of a table."""

import dataclasses

import numpy as np
import scipy.sparse

from tfcl.backend import numpy_backend
from tfcl.backend.transforms import apply_signed_power
from tfcl.methods.mixture import edits
from tfcl.methods.mixture.component_inputs import BITS_PER_CATEGORY, ComponentEncoder
from tfcl.methods.mixture.method import AdiabaticMixture
from tfcl.preprocessing.categorical import MIN_CATEGORY_ROWS, CategoricalEncoder
from tfcl.preprocessing.numeric import NumericEncoder
from tfcl.preprocessing.table import TableEncoder
from tfcl.statistics.components import Components, draw_samples, remap_component


def migrate_table_mixture(
    old_method: AdiabaticMixture, old_encoder: TableEncoder
) -> tuple[AdiabaticMixture, TableEncoder]:
    """Converts a mixture of dense features to one of compact rows.

    Its components are mapped linearly. The other heads are fitted to rows drawn from them.
    """
    columns = {
        name: dataclasses.replace(column, capacity=0)
        if isinstance(column, CategoricalEncoder)
        else NumericEncoder(has_values=True)
        for name, column in old_encoder.columns.items()
    }
    encoder = TableEncoder(columns, old_encoder.names, is_dense=False)  # type: ignore[arg-type]
    schema = encoder.schema
    method = AdiabaticMixture(
        old_method.options, old_method.training, (len(schema),), old_method.capacity, "table"
    ).change_schema(schema)

    state = old_method.state
    generator = np.random.default_rng(0)
    counts = edits.count_drawn_rows(state.class_weights)
    x = np.vstack(
        [
            _draw_compact_rows(components, count, old_encoder, method.estimator.power, generator)
            for components, count in zip(state.classes, counts, strict=True)
        ]
    )
    feature_map = _compute_feature_map(old_encoder, encoder)
    classes = [tuple(remap_component(c, feature_map) for c in part) for part in state.classes]
    column_state = edits.create_columns_from_rows(schema, x, counts, state.class_weights)
    method.state = state.replace(classes=classes).reset_columns(column_state)
    method.settle()
    # Format 2 stored the name of a category that a single row had.
    is_common = column_state.level_weights.sum(axis=1) > MIN_CATEGORY_ROWS / 2
    encoder = encoder.select_categories(is_common)
    return method.change_schema(encoder.schema), encoder


def _draw_compact_rows(
    components: Components,
    count: int,
    encoder: TableEncoder,
    power: float,
    generator: np.random.Generator,
) -> np.ndarray:
    """Draws numbers from the Gaussians, and categories and missing values by their frequencies."""
    samples, component_indices = draw_samples(components, count, generator)
    samples = apply_signed_power(samples, 1 / power, numpy_backend)
    means = np.array([component.mean for component in components])[component_indices]
    rows = np.empty((count, len(encoder.columns)))
    for index, (name, column) in enumerate(encoder.columns.items()):
        start = encoder.feature_slices[name].start
        uniforms = (generator.permutation(count) + 0.5) / count
        if isinstance(column, CategoricalEncoder):
            category_count = min(len(column.categories), column.capacity)
            cumulative = np.cumsum(means[:, start : start + category_count].clip(0), axis=1)
            codes = (cumulative < uniforms[:, None]).sum(axis=1)
            rows[:, index] = np.where(codes < category_count, codes, np.nan)
        else:
            rows[:, index] = np.where(uniforms < means[:, start + 1], np.nan, samples[:, start])
    return rows


def _compute_feature_map(
    old_encoder: TableEncoder, encoder: TableEncoder
) -> scipy.sparse.csr_array:
    """Returns the matrix from dense features to those of `ComponentEncoder`."""
    schema = encoder.schema
    codebook = ComponentEncoder.from_schema(schema).codebook
    starts = np.array([features.start for features in old_encoder.feature_slices.values()])
    number_count = len(schema.numeric_columns)
    bit_count = BITS_PER_CATEGORY * len(schema.categorical_columns)
    matrix = scipy.sparse.lil_array((old_encoder.width, number_count + bit_count))
    matrix[starts[schema.numeric_columns], np.arange(number_count)] = 1
    for index, column in enumerate(schema.categorical_columns):
        bits = codebook[schema.level_starts[column] + 1 : schema.level_starts[column + 1]]
        bits = bits[: old_encoder.columns[schema.names[column]].capacity]  # type: ignore[attr-defined]
        first_bit = number_count + BITS_PER_CATEGORY * index
        features = slice(starts[column], starts[column] + len(bits))
        matrix[features, first_bit : first_bit + BITS_PER_CATEGORY] = bits
    return matrix.tocsr()
