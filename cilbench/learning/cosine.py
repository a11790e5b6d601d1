"""Cosine similarity and the nearest-class-mean classifier."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.learning.stage import Stage
from cilbench.runtime.device import disable_autocast


def unit(vectors: Tensor) -> Tensor:
    """Return `vectors` [..., D] in fp32, L2-normalized along the last dimension."""
    return F.normalize(vectors.float(), dim=-1)


def cosines(a: Tensor, b: Tensor) -> Tensor:
    """Return the cosine similarities [N, C] between the rows of `a` [N, D] and `b` [C, D], always in fp32."""
    with disable_autocast(a):
        return unit(a) @ unit(b).T


def class_means(stage: Stage, features: Tensor) -> Tensor:
    """Return the mean feature of each new class, [len(stage.classes), ...].

    Args:
        stage: Provides the labels.
        features: [N, ...], one row per image of `stage`.
    """
    return torch.stack([class_features.mean(0) for class_features in stage.by_class(features)])


class Prototypes(nn.Module):
    """A classifier that scores features by their cosine similarity to each class mean.

    Args:
        width: The feature dimension D.
    """

    means: Tensor  # [C, D]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.means = nn.Buffer(torch.empty(0, width))

    def add(self, stage: Stage, features: Tensor) -> None:
        """Append the means of the new classes of `stage`, given the `features` [N, D] of its images."""
        self.means = torch.cat([self.means, class_means(stage, features)])

    def forward(self, features: Tensor) -> Tensor:
        return cosines(features, self.means)
