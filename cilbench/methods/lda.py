"""Linear discriminant analysis on the frozen features: class means under one pooled covariance."""

import torch
from torch import Tensor, nn

from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.cosine import class_means
from cilbench.learning.replay import compute_shrinkage
from cilbench.learning.settings import Positive, Settings
from cilbench.learning.stage import Stage
from cilbench.methods.base import Method
from cilbench.runtime.device import to_float64


class LDASettings(Settings):
    shrinkage: Positive = 0.3
    """Value added to the covariance's diagonal, as a multiple of the mean variance."""


class LDA(Method[LDASettings]):
    means: Tensor  # [C, D]
    scatter: Tensor  # [D, D], of the features around their own class's mean
    count: Tensor

    def __init__(self, settings: LDASettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.means = nn.Buffer(torch.empty(0, backbone.width))
        self.scatter = nn.Buffer(torch.zeros(backbone.width, backbone.width))
        self.count = nn.Buffer(torch.tensor(0))

    def learn(self, stage: Stage) -> None:
        features = self.embed(stage.images)
        self.means = torch.cat([self.means, class_means(stage, features)])
        centered = features - self.means[stage.labels]
        self.scatter += centered.T @ centered
        self.count += len(features)

    def scores(self, images: Images) -> Tensor:
        """Return μᵀ Σ⁻¹ f − ½ μᵀ Σ⁻¹ μ, the discriminant under a uniform class prior."""
        covariance, means = to_float64(self.scatter / self.count), to_float64(self.means)
        covariance.diagonal().add_(compute_shrinkage(covariance.diagonal(), self.settings.shrinkage))
        weights = torch.linalg.solve(covariance, means.T)
        return (to_float64(self.embed(images)) @ weights - (means.T * weights).sum(0) / 2).float()
