"""Evaluation: from scores to counts of correct predictions."""

import numpy as np
from torch import Tensor


def count_correct(scores: Tensor, labels: np.ndarray, class_ranges: list[range]) -> dict[str, list[int]]:
    """Count the top-1 hits, the top-5 hits and all images, grouped by the stage of the true label.

    Args:
        scores: [image_count, class_count], on the CPU.
        labels: [image_count], the true labels.
        class_ranges: The classes of each stage so far.

    Returns:
        The `StageRecord` fields `correct`, `top5` and `total`, each with one count per stage.
    """
    stage_indices = np.searchsorted([classes.stop for classes in class_ranges], labels, side="right")
    is_top1 = scores.argmax(1).numpy() == labels
    is_top5 = (scores.topk(min(5, scores.shape[1])).indices.numpy() == labels[:, None]).any(1)
    # With tied scores, `topk` may omit the `argmax` class.
    selections = {"correct": stage_indices[is_top1], "top5": stage_indices[is_top1 | is_top5], "total": stage_indices}
    return {name: np.bincount(indices, minlength=len(class_ranges)).tolist() for name, indices in selections.items()}
