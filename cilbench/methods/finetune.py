"""Sequential fine-tuning of one network with no protection against forgetting. These are the lower bounds."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from cilbench.backbone.attachments import AllWeights, ParallelAdapter
from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.heads import CosineHead, LinearHead
from cilbench.learning.loop import train
from cilbench.learning.losses import new_class_ce_loss
from cilbench.learning.settings import Count, Positive, Schedule
from cilbench.learning.stage import Stage
from cilbench.learning.trainer import LossFunction
from cilbench.learning.tuning import AdapterTuningSettings
from cilbench.methods.aper import APERAdapter
from cilbench.methods.base import ADAPTER_STEP_COST, FULL_STEP_COST, Method, StageSize, estimate_passes


class FinetuneSettings(Schedule):
    lr: Positive = 1e-3
    lr_decay: Literal["cosine", "none"] = "none"
    batch_size: Count = 128


class FullFinetuningMethod[S: FinetuneSettings](Method[S]):
    """Base class of methods that train all of the ViT's weights at every stage."""

    reads_frozen_features = False

    def __init__(self, settings: S, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.network = AllWeights(backbone.card)

    def encode(self, pixels: Tensor) -> Tensor:
        """Return the fine-tuned ViT's features [B, D] for `pixels` [B, 3, H, W]."""
        return self.backbone(pixels, self.network)

    def embed(self, images: Images) -> Tensor:
        return images.map(self.encode)

    @property
    def parameter_count(self) -> int:
        return super().parameter_count - self.backbone.card.parameters  # `network` replaces the frozen ViT

    def passes(self, stages: Sequence[StageSize]) -> float:
        return estimate_passes(stages, FULL_STEP_COST * self.settings.epochs)


class LinearHeadFinetuning[S: FinetuneSettings](FullFinetuningMethod[S]):
    """Base class of full fine-tuning methods with a linear classifier."""

    def __init__(self, settings: S, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.head = LinearHead(backbone.width)

    def grow(self, classes: range) -> None:
        self.head.grow(len(classes))

    def build_loss(self, stage: Stage) -> LossFunction:
        """Return the function from (pixels, labels) to the training loss in `stage`."""
        return lambda pixels, labels: new_class_ce_loss(self.head(self.encode(pixels)), labels, stage.classes)

    def learn(self, stage: Stage) -> None:
        train(stage, self, self.build_loss(stage), self.settings)

    def scores(self, images: Images) -> Tensor:
        return self.head(self.embed(images))


class Finetune(LinearHeadFinetuning[FinetuneSettings]):
    """Full fine-tuning with cross-entropy over the logits of the new classes."""


class FinetuneAdapter(Method[AdapterTuningSettings]):
    """Fine-tuning of one adapter and a cosine head, with the loss over the logits of all classes."""

    presets = APERAdapter.presets
    reads_frozen_features = False

    def __init__(self, settings: AdapterTuningSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.adapter, self.head = ParallelAdapter(backbone.card, settings.width), CosineHead(backbone.width)

    def grow(self, classes: range) -> None:
        self.head.grow(len(classes))

    def learn(self, stage: Stage) -> None:
        def compute_loss(pixels: Tensor, labels: Tensor) -> Tensor:
            return self.settings.classification_loss(self.head(self.backbone(pixels, self.adapter)), labels)

        train(stage, self, compute_loss, self.settings)

    def embed(self, images: Images) -> Tensor:
        return images.map(self.backbone.with_attachment(self.adapter))

    def scores(self, images: Images) -> Tensor:
        return self.head(self.embed(images))

    def passes(self, stages: Sequence[StageSize]) -> float:
        return estimate_passes(stages, ADAPTER_STEP_COST * self.settings.epochs)
