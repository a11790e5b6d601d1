"""Semantic Drift Compensation (Yu et al., CVPR 2020): an embedding trained with a triplet loss, and stored class
means that are corrected by the estimated drift of that embedding. Features are L2-normalized.

Shapes: N images, C classes, D channels.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.cosine import class_means, unit
from cilbench.learning.loop import train
from cilbench.learning.settings import Count, Positive, Weight
from cilbench.learning.stage import Stage
from cilbench.methods.finetune import FinetuneSettings, FullFinetuningMethod
from cilbench.runtime.device import disable_autocast


def compute_squared_distances(left: Tensor, right: Tensor) -> Tensor:
    """Return the squared Euclidean distances [N, C] between the rows of `left` [N, D] and `right` [C, D]."""
    with disable_autocast(left):
        return left.square().sum(1, keepdim=True) - 2 * left @ right.T + right.square().sum(1)


def triplet_loss(features: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Return the mean of max(0, d₊ − d₋ + m) over all triplets in the batch.

    Hard-triplet mining lowers the accuracy on old classes; see docs/baselines.md.

    Args:
        features: The batch's features, [N, D].
        labels: The batch's labels, [N].
        margin: m.
    """
    distances = compute_squared_distances(features, features).clamp_min(1e-6).sqrt()
    is_same_class = labels[:, None] == labels
    is_positive = is_same_class & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    triplet_mask = is_positive[:, :, None] & ~is_same_class[:, None, :]  # [anchor, positive, negative]
    violations = F.relu(distances[:, :, None] - distances[:, None, :] + margin)
    return (violations * triplet_mask).sum() / triplet_mask.sum().clamp_min(1)


def estimate_drift(means: Tensor, old_features: Tensor, new_features: Tensor, sigma: float) -> Tensor:
    """Return each class mean's drift [C, D]: the mean of f_new − f_old, weighted by exp(−|f_old − μ|² / 2σ²).

    Args:
        means: μ, the stored class means, [C, D].
        old_features: f_old, the features of the stage's images before training, [N, D].
        new_features: f_new, the features of the same images after training, [N, D].
        sigma: σ.
    """
    weights = (-compute_squared_distances(means, old_features) / (2 * sigma**2)).softmax(1)
    return weights @ (new_features - old_features)


class SDCSettings(FinetuneSettings):
    batch_size: Count = 64
    """Number of images per step. Triplets are formed within a batch."""
    margin: Weight = 0.1
    """m, the margin of the triplet loss."""
    sigma: Positive = 0.2
    """σ of the Gaussian kernel that weights each image's drift."""


class SDC(FullFinetuningMethod[SDCSettings]):
    version = 2
    means: Tensor

    def __init__(self, settings: SDCSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.means = nn.Buffer(torch.empty(0, backbone.width))

    def encode(self, pixels: Tensor) -> Tensor:
        return unit(super().encode(pixels))

    def learn(self, stage: Stage) -> None:
        loss = partial(triplet_loss, margin=self.settings.margin)
        old_features = self.embed(stage.images) if stage.index else None
        train(stage, self.network, loss, self.settings, encode=self.encode)
        new_features = self.embed(stage.images)
        if old_features is not None:
            self.means += estimate_drift(self.means, old_features, new_features, self.settings.sigma)
        self.means = torch.cat([self.means, class_means(stage, new_features)])

    def scores(self, images: Images) -> Tensor:
        return -compute_squared_distances(self.embed(images), self.means)
