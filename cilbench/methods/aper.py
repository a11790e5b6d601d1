"""APER, also called ADAM (Zhou et al., "Revisiting Class-Incremental Learning with Pre-Trained Models", IJCV 2024).

Tunes an attachment in the first stage, then classifies by the prototypes of the concatenated frozen and tuned
features. The defaults follow the authors' code, which differs from the paper.
"""

from typing import ClassVar

import torch
from torch import Tensor

from cilbench.backbone.attachments import AllWeights, ParallelAdapter, ScaleAndShift, VisualPrompts
from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.cosine import Prototypes
from cilbench.learning.settings import Count, Positive, Settings, Weight
from cilbench.learning.stage import Stage
from cilbench.learning.tuning import AdapterTuningSettings, Tuning
from cilbench.methods.base import Presets
from cilbench.methods.first_stage import FirstStageTuningMethod


class APER[S: Settings](FirstStageTuningMethod[S]):
    """Base class of the APER variants, which differ in `build_attachment`."""

    def __init__(self, settings: S, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.prototypes = Prototypes(2 * backbone.width)
        self.reads_frozen_features = True

    def extract_features(self, images: Images) -> Tensor:
        return torch.cat([images.features(self.backbone), super().extract_features(images)], 1)

    def fit_head(self, stage: Stage, features: Tensor) -> None:
        self.prototypes.add(stage, features)

    def scores(self, images: Images) -> Tensor:
        return self.prototypes(self.extract_features(images))


class APERAdapter(APER[AdapterTuningSettings]):
    presets: ClassVar[Presets] = {"imagenet-r": {"lr": 0.05, "batch_size": 24, "weight_decay": 5e-3}}

    def build_attachment(self) -> ParallelAdapter:
        return ParallelAdapter(self.backbone.card, self.settings.width)


class APERSSF(APER[Tuning]):
    def build_attachment(self) -> ScaleAndShift:
        return ScaleAndShift(self.backbone.card)


class ShallowVPTSettings(Tuning):
    prompts: Count = 5
    """Number of prompt tokens per prompted block."""


class APERShallowVPT(APER[ShallowVPTSettings]):
    def build_attachment(self) -> VisualPrompts:
        return VisualPrompts(self.backbone.card, self.settings.prompts, deep=False)


class DeepVPTSettings(ShallowVPTSettings):
    epochs: Count = 5
    lr: Positive = 0.05
    batch_size: Count = 16


class APERDeepVPT(APER[DeepVPTSettings]):
    presets: ClassVar[Presets] = {
        "objectnet": {"epochs": 20, "lr": 0.01, "batch_size": 128},
        "omnibenchmark": {"epochs": 20, "lr": 0.01, "batch_size": 48},
    }

    def build_attachment(self) -> VisualPrompts:
        return VisualPrompts(self.backbone.card, self.settings.prompts, deep=True)


class APERFinetuneSettings(Tuning):
    weight_decay: Weight = 0.05


class APERFinetune(APER[APERFinetuneSettings]):
    # The defaults are the settings of the published CIFAR-100 result.
    presets: ClassVar[Presets] = {
        dataset: {"epochs": 5, "batch_size": 128, "weight_decay": 5e-4}
        for dataset in ("cub", "imagenet-r", "imagenet-a", "objectnet", "omnibenchmark", "vtab")
    }

    def build_attachment(self) -> AllWeights:
        return AllWeights(self.backbone.card)
