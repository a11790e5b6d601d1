"""Prototypes in a feature space that gains a subspace at every stage (EASE; Zhou et al., CVPR 2024).

Shapes: N images, C classes, T stages and subspaces, D channels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.learning.cosine import class_means, cosines, unit
from cilbench.learning.stage import Stage


def complete_prototypes(means: Tensor, class_ranges: list[range]) -> Tensor:
    """Synthesize the prototypes in `means` [C, T, D] of classes in subspaces added after their stage.

    In subspace j, an old class is a mixture of the classes of stages j and after, weighted
    by the softmax of their cosine to it in its own subspace. `class_ranges` has each stage's classes.
    """
    similarity = torch.cat([cosines(means[c.start : c.stop, t], means[:, t]) for t, c in enumerate(class_ranges)])
    completed = means.clone()
    for j, classes in enumerate(class_ranges[1:], 1):
        old, new = slice(classes.start), slice(classes.start, None)
        completed[old, j] = similarity[old, new].softmax(1) @ means[new, j]
    return completed


def compute_reweighted_scores(features: Tensor, means: Tensor, class_ranges: list[range], alpha: float) -> Tensor:
    """Return each class's cosine in its own subspace, plus `alpha` / (T − 1) times those in the others: [N, C]."""
    weights = means.new_full((len(means), len(class_ranges), 1), alpha / max(len(class_ranges) - 1, 1))
    for t, classes in enumerate(class_ranges):
        weights[classes.start : classes.stop, t] = 1
    return unit(features).flatten(1) @ (weights * unit(means)).flatten(1).T


class SubspacePrototypes(nn.Module):
    """Each class's mean feature in every subspace, for features of `width` channels."""

    means: Tensor  # [C, T, D]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.class_ranges: list[range] = []
        self.means = nn.Buffer(torch.empty(0, 0, width))

    def grow(self, classes: range) -> None:
        self.class_ranges.append(classes)

    def add(self, stage: Stage, features: Tensor) -> None:
        """Add the classes of `stage`, from its images' `features` [N, T, D] in all subspaces so far."""
        padded_means = F.pad(self.means, (0, 0, 0, 1))
        self.means = complete_prototypes(torch.cat([padded_means, class_means(stage, features)]), self.class_ranges)

    def forward(self, features: Tensor, alpha: float) -> Tensor:
        return compute_reweighted_scores(features, self.means, self.class_ranges, alpha)
