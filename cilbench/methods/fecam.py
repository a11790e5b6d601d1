"""FeCAM (Goswami et al., NeurIPS 2023) on the frozen features: a Mahalanobis distance for each class.

Each covariance is shrunk, then normalized to a correlation matrix. As in LAMDA-PILOT, only the
diagonal is shrunk, and there is no Tukey transform: a ViT's features can be negative.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.cosine import unit
from cilbench.learning.modules import Modules
from cilbench.learning.replay import ClassGaussians, compute_shrinkage
from cilbench.learning.settings import Positive, Settings
from cilbench.learning.stage import Stage
from cilbench.methods.base import Method, StageSize
from cilbench.runtime.device import to_float64
from cilbench.runtime.onednn import matmul_transposed


def compute_mahalanobis(offsets: Tensor, factor: Tensor, shrinkage: float) -> Tensor:
    """Return xᵀ C⁻¹ x for each row x of `offsets`, where C is the correlation matrix of Σ + γI.

    Σ = RᵀR for the `factor` R, and γ is `shrinkage` times its mean variance.
    With y = x √diag(Σ + γI), Woodbury's identity makes that (|y|² − |L⁻¹ R y|²) / γ, where
    L Lᵀ = R Rᵀ + γI. So the cost grows with the rank of Σ, which is at most the class's image count.
    """
    variances = factor.square().sum(0)
    gamma = compute_shrinkage(variances, shrinkage)
    kernel = to_float64(matmul_transposed(factor, factor))
    kernel.diagonal().add_(gamma.to(kernel.device))
    projection = torch.linalg.solve_triangular(torch.linalg.cholesky(kernel).to(factor), factor, upper=False)
    y = offsets * (variances / gamma + 1).sqrt()
    return y.square().sum(1) - matmul_transposed(y, projection).square().sum(1)


class FeCAMSettings(Settings):
    shrinkage: Positive = 30
    """Value added to each covariance's diagonal, as a multiple of its mean variance."""


class FeCAM(Method[FeCAMSettings]):
    def __init__(self, settings: FeCAMSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.gaussians = Modules[ClassGaussians]()

    def grow(self, classes: range) -> None:
        self.gaussians.append(ClassGaussians(classes))

    def learn(self, stage: Stage) -> None:
        self.gaussians.newest.fit_features(stage, self.embed(stage.images))

    def scores(self, images: Images) -> Tensor:
        features = unit(self.embed(images))
        classes = (pair for stage in self.gaussians for pair in zip(unit(stage.means), stage.factors, strict=True))
        return -torch.stack(
            [compute_mahalanobis(features - mean, r, self.settings.shrinkage) for mean, r in classes], 1
        )

    def passes(self, stages: Sequence[StageSize]) -> float:
        width = self.backbone.width
        rank = min(width, stages[0].train / len(stages[0].classes))
        return (
            sum(8 * size.classes.stop * (size.test + 3 * rank) * rank * width for size in stages)
            / self.backbone.card.flops
        )
