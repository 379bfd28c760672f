"""Attributes a prediction to the columns of its row."""

import numpy as np
import scipy.special

from tfcl.common.batching import map_batches
from tfcl.common.errors import UserError
from tfcl.data.samples import Samples
from tfcl.methods.interfaces import ReadsColumns
from tfcl.model.predictor import Predictor
from tfcl.preprocessing.table import TableEncoder

_REFERENCE_ROW_COUNT = 4
_BATCH_ROWS = 4096


def explain_predictions(predictor: Predictor, samples: Samples) -> tuple[list[str], np.ndarray]:
    """Returns the column names and [samples, columns], their contributions to each sample's logit.

    The logit is the log-odds of the predicted label. Contributions are Shapley values, estimated
    by changing typical rows into the sample one column at a time, in opposite orders. They add
    up to the sample's logit minus the mean of the typical rows'.
    """
    method = predictor.snapshot
    encoder = predictor.preprocessor.encoder
    if not isinstance(method, ReadsColumns):
        raise UserError("Only the mixture explains its predictions.")
    if predictor.preprocessor.kind not in ("table", "vector") or predictor.preprocessor.extractor:
        raise UserError(
            "Only a model of a table or of vectors has columns to explain a prediction by."
        )
    encoded = predictor.preprocessor.encode(samples)
    column_slices = {str(index): slice(index, index + 1) for index in range(encoded.shape[1])}
    if isinstance(encoder, TableEncoder):
        column_slices = encoder.feature_slices
    column_count = len(column_slices)
    widths = [part.stop - part.start for part in column_slices.values()]
    generator = np.random.default_rng(0)
    references = method.create_reference_rows(_REFERENCE_ROW_COUNT)
    # For each reference row, the step at which each column takes the sample's value.
    orders = [generator.permutation(column_count) for _ in range(_REFERENCE_ROW_COUNT // 2)]
    orders += [column_count - 1 - order for order in orders]

    def explain_batch(batch: np.ndarray) -> np.ndarray:
        class_ids = predictor.compute_method_outputs(batch)["logits"].argmax(axis=1)
        contributions = np.zeros((len(batch), column_count))
        for reference, order in zip(references, orders, strict=True):
            is_replaced = np.repeat(order, widths) < np.arange(column_count + 1)[:, None]
            rows = np.where(is_replaced, batch[:, None], reference).reshape(-1, batch.shape[1])
            logits = map_batches(predictor.compute_method_outputs, rows)["logits"]
            log_odds = _compute_log_odds(logits, np.repeat(class_ids, column_count + 1))
            contributions += np.diff(log_odds.reshape(len(batch), -1))[:, order]
        return contributions / len(orders)

    batch_size = max(_BATCH_ROWS // (column_count + 1), 1)
    return list(column_slices), map_batches(explain_batch, encoded, batch_size)


def _compute_log_odds(logits: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    """Maps [rows, classes] to the [rows] log-odds of `class_ids`, or to 0 for a single class."""
    if logits.shape[1] == 1:
        return np.zeros(len(logits))
    is_selected = np.arange(logits.shape[1]) == class_ids[:, None]
    logits = logits.astype(float)
    return logits[is_selected] - scipy.special.logsumexp(np.where(is_selected, -np.inf, logits), 1)
