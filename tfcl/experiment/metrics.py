"""Summaries of the accuracy matrix, whose entry [i][j] is the accuracy on task j after task i.

`test_sample_counts` always has one entry for each task.
"""

import numpy as np

AccuracyMatrix = list[list[float]]


def compute_pooled_accuracies(matrix: AccuracyMatrix, test_sample_counts: list[int]) -> list[float]:
    """Returns, for each task, the accuracy after it on the test samples of all tasks up to it."""
    return [float(np.average(row, weights=test_sample_counts[: len(row)])) for row in matrix]


def compute_forgetting(matrix: AccuracyMatrix) -> float:
    """Returns the mean, over all tasks but the last, of best earlier minus final accuracy."""
    *earlier_rows, final_row = matrix
    differences = [
        max(row[task_index] for row in earlier_rows[task_index:]) - final_row[task_index]
        for task_index in range(len(earlier_rows))
    ]
    return float(np.mean(differences)) if differences else 0.0


def compute_backward_transfer(matrix: AccuracyMatrix) -> float:
    """Returns the mean, over all tasks j but the last, of matrix[-1][j] − matrix[j][j]."""
    *earlier_rows, final_row = matrix
    differences = [final_row[index] - row[index] for index, row in enumerate(earlier_rows)]
    return float(np.mean(differences)) if differences else 0.0


def compute_base_and_novel_accuracies(
    final_row: list[float], test_sample_counts: list[int]
) -> dict[str, float | None]:
    """Returns the final accuracy on the first task, and pooled over the later tasks, if any."""
    base_accuracy, *later_accuracies = final_row
    novel_accuracy = None
    if later_accuracies:
        novel_accuracy = float(np.average(later_accuracies, weights=test_sample_counts[1:]))
    return {"base_accuracy": base_accuracy, "novel_accuracy": novel_accuracy}


def compute_mean_recall(y: np.ndarray, is_correct: np.ndarray) -> float:
    """Returns the unweighted mean of the recall of each class in `y`."""
    class_ids = np.unique(y, return_inverse=True)[1]
    return float(np.mean(np.bincount(class_ids, is_correct) / np.bincount(class_ids)))


def summarize_matrix(matrix: AccuracyMatrix, test_sample_counts: list[int]) -> dict[str, float]:
    """Returns the scalar metrics of `matrix`, by their keys in `results.json`."""
    pooled_accuracies = compute_pooled_accuracies(matrix, test_sample_counts)
    return {
        "final_accuracy": pooled_accuracies[-1],
        "forgetting": compute_forgetting(matrix),
        "backward_transfer": compute_backward_transfer(matrix),
        "average_incremental_accuracy": float(np.mean(pooled_accuracies)),
        "average_incremental_task_accuracy": float(np.mean([np.mean(row) for row in matrix])),
    }
