"""One task of the mixture: some rows are scored for calibration, then all are learned."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tfcl.backend import numpy_backend
from tfcl.methods.mixture import replay, typicality
from tfcl.methods.mixture.column_checks import mask_task_constants, warn_of_unit_changes
from tfcl.methods.mixture.column_state import ColumnState, Rows
from tfcl.methods.mixture.disclosure import blur_small_classes
from tfcl.methods.mixture.estimator import ClassRows, MixtureEstimator
from tfcl.methods.mixture.scorers import MixtureScorer
from tfcl.methods.mixture.state import MAX_TYPICALITY_SCORES, MixtureState
from tfcl.methods.task import Task
from tfcl.statistics.calibration import MAX_ROWS, ScoredRows
from tfcl.statistics.column_profile import ColumnProfile
from tfcl.statistics.outliers import compute_outlier_bounds

_CALIBRATION_GROWTH = 1.2  # So that calibration adds a constant fraction to the cost of learning.
_MAX_SMALL_MODEL_SAMPLES = 1000  # Up to here, every new class triggers a calibration.
_HOLDOUT_DIVISOR = 5
_MAX_WIDE_HOLDOUT_ROWS = 500
_MAX_WIDE_TRIAL_ROWS_PER_CLASS = 1000
_MAX_TRIAL_ROWS_PER_CLASS = 5000
_MIN_LARGE_TASK_ROWS = 400
_MIN_LARGE_TASK_FRACTION = 0.25
_SQUARED_FEATURES_PER_ROW = 2000  # Deriving the heads costs as much as learning so many rows.
_TREE_GROWTH_IN_LARGE_TASKS = 1.1
_TREE_GROWTH_IN_SMALL_TASKS = 3.0


@dataclasses.dataclass
class TaskLearner:
    """Takes a state through one task.

    Attributes:
        state: Is replaced by each step.
        get_old_scorer: Returns the scorer of the state before the task, if that has classes.
    """

    estimator: MixtureEstimator
    state: MixtureState
    generator: np.random.Generator
    get_old_scorer: Callable[[], MixtureScorer] | None = None
    fits_trees: bool = True

    def learn_task(self, task: Task) -> MixtureState:
        rows, class_rows = self._prepare_rows(task)
        self._score_rows(task, rows, class_rows)
        state = self.estimator.add_rows(self.state, rows, class_rows)
        if state.columns and _are_trees_stale(state.columns, _TREE_GROWTH_IN_SMALL_TASKS):
            state = state.replace_trees(replay.fit_trees(state.columns, self.generator))
        return state

    def score_task(self, task: Task) -> MixtureState:
        """Returns the state with the task's held-out scores, but not its statistics or trees."""
        self.fits_trees = False
        self._score_rows(task, *self._prepare_rows(task))
        return self.state

    def _score_rows(self, task: Task, rows: Rows, class_rows: ClassRows) -> None:
        """Records scores for the calibrator and for typicality, if they are due."""
        state = self.state
        old_weight = state.class_weights.sum()
        total_weight = old_weight + rows.weights.sum()
        is_small_model = total_weight <= _MAX_SMALL_MODEL_SAMPLES
        has_new_class = task.class_count > task.old_class_count
        has_grown = total_weight >= _CALIBRATION_GROWTH * state.weight_at_typicality_scores
        updates_typicality = has_grown or (has_new_class and is_small_model)
        unscored_count = state.unscored_row_count + len(rows.y)
        is_due = updates_typicality
        if state.columns:
            is_affordable = (
                unscored_count * _SQUARED_FEATURES_PER_ROW >= state.columns.basis.width**2
            )
            is_due = is_due or has_new_class or is_affordable
        if not (is_due and task.class_count > 1):
            self.state = state.replace(unscored_row_count=unscored_count)
            return
        scored_rows = state.scored_rows.discount(max(1 - unscored_count / total_weight, 0))
        self.state = state.replace(scored_rows=scored_rows, unscored_row_count=0)

        # A large task may itself be the change that the heads with short memories follow.
        is_large = len(rows.y) >= min(_MIN_LARGE_TASK_ROWS, _MIN_LARGE_TASK_FRACTION * old_weight)
        if self.get_old_scorer and not (has_new_class or is_large):
            trial = state
            scorer = self.get_old_scorer()
            scores = [self._record_scores(scorer, rows, age=len(rows.y))]
        else:
            # One holdout of a small table would be too few rows to weigh the heads.
            is_cross_validated = state.columns and is_small_model and is_large
            scores = []
            for fold in range(_HOLDOUT_DIVISOR if is_cross_validated else 1):
                fold_trial, holdout = self._fit_trial(state, rows, class_rows, fold)
                if len(holdout.y):
                    trial = fold_trial
                    scorer = self.estimator.derive_scorer(trial)
                    scores.append(self._record_scores(scorer, holdout, 0 if fold else len(rows.y)))
            if not scores:
                return
        self._record_synthetic_scores(scorer, trial)
        if updates_typicality:
            self._record_typicality(scorer, trial, np.vstack(scores), total_weight)

    def _prepare_rows(self, task: Task) -> tuple[Rows, ClassRows]:
        """Extends `state` to the task's classes and values, and shuffles each class's rows."""
        state = self.state
        if not state.classes and task.weights is not None:
            state = state.replace(weight_unit=float(task.weights.mean()))
        weights = state.convert_weights(task)
        if new_count := task.class_count - len(state.classes):
            state = state.replace(
                classes=state.classes + [()] * new_count,
                class_weights=np.pad(state.class_weights, (0, new_count)),
            )
        x = blur_small_classes(task, state, self.estimator)
        if columns := state.columns:
            warn_of_unit_changes(columns, x)
            maxima = np.full(len(columns.schema), np.nan)
            maxima[columns.schema.numeric_columns] = columns.basis.knots[:, -1]
            profile = ColumnProfile.from_rows(x, columns.schema.is_numeric, maxima)
            x = mask_task_constants(columns, profile, x)
            columns = dataclasses.replace(columns, profile=columns.profile.add(profile))
            columns = columns.ensure_classes(task.class_count).adapt_basis(
                x, task.y, self.generator, task.is_compared
            )
            state = state.replace(columns=columns)
        self.state = state
        class_rows = task.group_by_class()
        for _, indices in class_rows:
            self.generator.shuffle(indices)
        return Rows(x, task.y, weights), class_rows

    def _fit_trial(
        self, state: MixtureState, rows: Rows, class_rows: ClassRows, fold: int
    ) -> tuple[MixtureState, Rows]:
        """Returns `state` after learning all of the task but a holdout, and that holdout.

        If trees are due, they are fitted here and kept, so that the holdout also measures them.
        """
        max_count = _MAX_TRIAL_ROWS_PER_CLASS if state.columns else _MAX_WIDE_TRIAL_ROWS_PER_CLASS
        max_holdout_count = -(
            -(MAX_ROWS if state.columns else _MAX_WIDE_HOLDOUT_ROWS) // len(class_rows)
        )
        holdout_parts = []
        other_rows = []
        for class_id, indices in class_rows:
            holdout_count = len(indices) // _HOLDOUT_DIVISOR
            if not (holdout_count or fold) and state.classes[class_id]:  # A new one needs its rows.
                holdout_count = len(indices)
            holdout_count = min(holdout_count, max_holdout_count)
            indices = np.roll(indices, -fold * holdout_count)
            holdout_parts.append(indices[:holdout_count])
            if holdout_count < len(indices):
                other_rows.append((class_id, indices[holdout_count:]))
        holdout_indices = np.concatenate(holdout_parts)
        holdout = rows.select(self.generator.permutation(holdout_indices)[:MAX_ROWS])
        if not (len(holdout_indices) and other_rows):
            return state, holdout

        # A subsample stands for all the other rows.
        weights = rows.weights.copy()
        for _, indices in other_rows:
            weights[indices] *= max(len(indices) / max_count, 1) if state.columns else 1
        subsample = [(class_id, indices[:max_count]) for class_id, indices in other_rows]
        trial = self.estimator.add_rows(state, rows._replace(weights=weights), subsample)
        if (
            self.fits_trees
            and trial.columns
            and _are_trees_stale(trial.columns, _TREE_GROWTH_IN_LARGE_TASKS)
        ):
            real_indices = np.concatenate([indices for _, indices in other_rows])
            real_rows = replay.subsample_rows(rows, real_indices, self.generator)
            tree_model = replay.fit_trees(trial.columns, self.generator, real_rows, holdout)
            trial = trial.replace_trees(tree_model)
            self.state = self.state.replace_trees(tree_model)
        return trial, holdout

    def _record_scores(self, scorer: MixtureScorer, rows: Rows, age: int) -> np.ndarray:
        """Adds `rows` to the calibrator's, and returns their scores under the likelihood head."""
        if self.state.columns:  # A rare row of sentinel values says nothing about the heads.
            lower_bounds, upper_bounds = compute_outlier_bounds(rows.x, None, False)
            is_outlier = (rows.x < lower_bounds) | (rows.x > upper_bounds)
            if (is_ordinary := is_outlier.mean(axis=1) < 0.5).mean() > 0.9:
                rows = rows.select(np.flatnonzero(is_ordinary))
        scored_rows, scores = compute_scored_rows(scorer, rows)
        self.state = self.state.replace(scored_rows=self.state.scored_rows.append(scored_rows, age))
        return scores

    def _record_synthetic_scores(self, scorer: MixtureScorer, trial: MixtureState) -> None:
        """Draws rows for each class without scored ones, such as a first task's only class."""
        scored_rows = self.state.scored_rows
        scored_counts = np.bincount(scored_rows.class_ids[:, 0], minlength=len(trial.classes))
        if trial.columns and not scored_counts.all():
            counts = (scored_counts == 0) * (trial.class_weights // _HOLDOUT_DIVISOR).astype(int)
            if counts.any():
                counts = np.minimum(counts, MAX_ROWS // len(counts) + 1)
                x, y, _ = replay.draw_rows(trial.columns, counts, self.generator)
                self._record_scores(scorer, Rows(x, y, np.ones(len(y))), age=0)

    def _record_typicality(
        self, scorer: MixtureScorer, trial: MixtureState, scores: np.ndarray, total_weight: float
    ) -> None:
        real_scores = scorer.compute_in_distribution_scores(
            scores[:MAX_TYPICALITY_SCORES], numpy_backend
        )
        synthetic_scores = typicality.score_synthetic_samples(
            scorer, trial.classes, self.estimator.clustering
        )
        standardized = typicality.standardize_scores(real_scores, synthetic_scores)
        self.state = self.state.add_typicality_scores(standardized, total_weight)


@np.errstate(all="ignore")  # The heads clamp the values that overflow.
def compute_scored_rows(scorer: MixtureScorer, rows: Rows) -> tuple[ScoredRows, np.ndarray]:
    """Returns the calibrator's record of `rows`, and their scores under the likelihood head."""
    head_logits, scores = scorer.compute_head_logits(rows.x, numpy_backend)
    logits = scorer.calibrator.compute_logits(head_logits, numpy_backend)
    weights = rows.weights / rows.weights.mean()
    return ScoredRows.from_scores(head_logits.mT, logits, rows.y, weights), scores


def _are_trees_stale(columns: ColumnState, growth: float) -> bool:
    if not (model := columns.tree_model):
        return replay.can_fit_trees(columns)
    used_columns = np.append(model.columns, columns.schema.level_columns[model.levels])
    return bool(
        columns.class_weights.sum() >= growth * model.row_count
        or columns.find_ignored_columns()[used_columns].any()
    )
