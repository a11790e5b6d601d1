"""RanPAC (McDonnell et al., NeurIPS 2023): ridge regression on a random projection of the tuned features.

As in LAMDA-PILOT, the ridge penalty is selected at each stage on that stage's data only. Unlike LAMDA-PILOT, this
skips penalties below the rounding error of the fp32 Gram matrix, for which the solution is numerical noise.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cilbench.backbone.attachments import ParallelAdapter
from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.ridge import CHUNK_ROWS, RidgeRegression, compute_validation_errors, iter_projected_chunks
from cilbench.learning.settings import Count
from cilbench.learning.stage import Stage
from cilbench.learning.tuning import AdapterTuningSettings
from cilbench.methods.base import StageSize
from cilbench.methods.first_stage import FirstStageTuningMethod
from cilbench.runtime.memory import trim_heap
from cilbench.runtime.onednn import matmul_transposed

RIDGE_PENALTIES = [10.0**power for power in range(-8, 9)]
TRAIN_FRACTION = 0.8  # of a stage's images; the remainder is the validation set that selects the penalty


class RanPACSettings(AdapterTuningSettings):
    adapter: bool = True
    """Tune an adapter in the first stage."""
    projection: Count = 10_000
    """M, the width of the random projection. Memory use is proportional to M²."""


class RanPAC(FirstStageTuningMethod[RanPACSettings]):
    projection: Tensor

    def __init__(self, settings: RanPACSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.projection = nn.Buffer(torch.randn(settings.projection, backbone.width))
        self.ridge = RidgeRegression(settings.projection)

    def build_attachment(self) -> ParallelAdapter | None:
        return ParallelAdapter(self.backbone.card, self.settings.width) if self.settings.adapter else None

    def project_features(self, features: Tensor) -> Tensor:
        """Return ReLU(features Wᵀ), [N, M], for `features` [N, D] and the fixed random matrix W."""
        return matmul_transposed(features, self.projection).relu_()

    def fit_head(self, stage: Stage, features: Tensor) -> None:
        permutation = torch.from_numpy(stage.reseed("ridge").permutation(len(features))).to(features.device)
        features = features[permutation]
        targets = torch.eye(stage.classes.stop, device=features.device)[stage.labels[permutation]]
        for projected_chunk, target_chunk in iter_projected_chunks(self.project_features, features, targets):
            self.ridge.accumulate_statistics(projected_chunk, target_chunk)
        min_penalty = self.ridge.min_penalty
        penalties = [penalty for penalty in RIDGE_PENALTIES if penalty >= min_penalty] or [min_penalty]
        train_count = max(1, int(TRAIN_FRACTION * len(features)))
        new_class_targets = targets[:, stage.classes.start :]
        if len(features) > CHUNK_ROWS:  # The fp64 validation matrix and its Cholesky factor set the run's peak memory.
            trim_heap()
        errors = compute_validation_errors(self.project_features, features, new_class_targets, train_count, penalties)
        stage.measures["ridge"] = penalties[int(errors.argmin())]
        self.ridge.solve(stage.measures["ridge"])

    def scores(self, images: Images) -> Tensor:
        weights = self.ridge.weights.T.contiguous()
        chunks = self.extract_features(images).split(CHUNK_ROWS)
        return torch.cat([matmul_transposed(self.project_features(chunk), weights) for chunk in chunks])

    def passes(self, stages: Sequence[StageSize]) -> float:
        width = self.settings.projection
        flops = sum(width**2 * (width / 3 + 2 * size.train) for size in stages)  # Cholesky and Gram matrix
        # The factor 3 accounts for fp32 matmuls being slower than the backbone's mixed-precision ones.
        return super().passes(stages) + 3 * flops / self.backbone.card.flops
