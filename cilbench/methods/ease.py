"""EASE (Zhou et al., "Expandable Subspace Ensemble for Pre-Trained Model-Based Class-Incremental
Learning", CVPR 2024): one new adapter per stage, each of which defines a feature subspace with its own prototypes.

The defaults follow the authors' configs. Their OmniBenchmark config selects APER-Adapter; the preset here runs EASE.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from cilbench.backbone.attachments import ParallelAdapter
from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.modules import Modules
from cilbench.learning.settings import Positive, Weight
from cilbench.learning.stage import Stage
from cilbench.learning.subspaces import SubspacePrototypes
from cilbench.learning.tuning import AdapterTuningSettings, tune
from cilbench.methods.base import ADAPTER_STEP_COST, Method, Presets, StageSize


class EASESettings(AdapterTuningSettings):
    lr: Positive = 0.025
    other_weight: Weight = 0.1
    """α, the total weight of the other stages' subspaces in a class's score."""


class EASE(Method[EASESettings]):
    presets: ClassVar[Presets] = {
        "cub": {"lr": 0.008, "batch_size": 32, "other_weight": 0.05},
        "imagenet-r": {"lr": 0.05, "batch_size": 16, "weight_decay": 5e-3},
        "imagenet-a": {"lr": 0.05, "batch_size": 32, "weight_decay": 5e-3},
        "objectnet": {"lr": 0.05, "epochs": 25, "weight_decay": 5e-3, "other_weight": 0.2},
        "omnibenchmark": {"lr": 0.01, "batch_size": 16},
        "vtab": {"lr": 0.03, "batch_size": 16, "epochs": 45, "weight_decay": 5e-3, "width": 16},
    }
    reads_frozen_features = False

    def __init__(self, settings: EASESettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.adapters = Modules[ParallelAdapter]()
        self.prototypes = SubspacePrototypes(backbone.width)

    def grow(self, classes: range) -> None:
        self.adapters.append(ParallelAdapter(self.backbone.card, self.settings.width))
        self.prototypes.grow(classes)

    def learn(self, stage: Stage) -> None:
        tune(stage, self.backbone, self.adapters.newest, self.settings)
        self.prototypes.add(stage, self.embed(stage.images))

    def embed(self, images: Images) -> Tensor:
        return torch.stack([images.features(self.backbone.with_attachment(adapter)) for adapter in self.adapters], 1)

    def scores(self, images: Images) -> Tensor:
        return self.prototypes(self.embed(images), self.settings.other_weight)

    def passes(self, stages: Sequence[StageSize]) -> float:
        tuning_cost = ADAPTER_STEP_COST * self.settings.epochs
        train_passes = sum((tuning_cost + adapter_count) * size.train for adapter_count, size in enumerate(stages, 1))
        return train_passes + len(stages) * stages[-1].test
