"""Stored features and class Gaussians, for replay in later stages.

A method creates one module per stage, so that checkpoints write each only once.

Shapes: N images, C classes, D channels.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cilbench.learning.cosine import class_means
from cilbench.learning.stage import Batch, Stage
from cilbench.runtime.device import to_float64


class FeatureBuffer(nn.Module):
    """All features and labels of one stage."""

    features: Tensor  # [N, D]
    labels: Tensor  # [N]

    def __init__(self) -> None:
        super().__init__()
        self.features, self.labels = nn.Buffer(torch.empty(0)), nn.Buffer(torch.empty(0, dtype=torch.long))

    def store_features(self, stage: Stage, features: Tensor) -> None:
        """Store `features` [N, D] with the labels of `stage`."""
        self.features, self.labels = features, stage.labels

    def get_features(self) -> Batch:
        """Return the stored features and labels."""
        return self.features, self.labels


class ClassGaussians(nn.Module):
    """The mean μ and covariance Σ = RᵀR of each class of one stage.

    Most classes have fewer images than channels, so Σ is singular and has no Cholesky factor. R comes from a QR
    decomposition of the centered features instead. It is exact at any rank, has at most one row per image, and is
    zero for a class with one image.

    Args:
        classes: The stage's new labels.
    """

    means: Tensor  # [C, D]
    factors: Tensor  # [C, rank, D]

    def __init__(self, classes: range) -> None:
        super().__init__()
        self.classes = classes
        self.means, self.factors = nn.Buffer(torch.empty(0)), nn.Buffer(torch.empty(0))

    def fit_features(self, stage: Stage, features: Tensor) -> None:
        """Estimate μ and R from the `features` [N, D] of the images of `stage`."""
        self.means = class_means(stage, features)
        centered = ((rows - rows.mean(0)) / max(len(rows) - 1, 1) ** 0.5 for rows in stage.by_class(features))
        factors = [torch.linalg.qr(to_float64(rows), mode="r").R for rows in centered]
        self.factors = pad_sequence(factors, batch_first=True).to(features)

    def sample_features(self, samples_per_class: int) -> Batch:
        """Return `samples_per_class` features μ + ε R of each class, with ε ~ N(0, I), and their labels."""
        class_count, rank, _ = self.factors.shape
        noise = torch.randn(class_count, samples_per_class, rank, device=self.means.device)
        labels = torch.arange(self.classes.start, self.classes.stop, device=self.means.device)
        return (self.means[:, None] + noise @ self.factors).flatten(0, 1), labels.repeat_interleave(samples_per_class)


def compute_shrinkage(variances: Tensor, shrinkage: float) -> Tensor:
    """Return the scalar to add to the diagonal of a covariance matrix.

    Args:
        variances: The diagonal [D].
        shrinkage: The multiple of the mean variance to add. If that mean is 0, as with one image per class, 1 is used.
    """
    mean_variance = variances.mean()
    return shrinkage * torch.where(mean_variance > 0, mean_variance, 1)


def concat_batches(batches: list[Batch]) -> Batch:
    """Concatenate the features and the labels of `batches`."""
    features, labels = zip(*batches, strict=True)
    return torch.cat(features), torch.cat(labels)
