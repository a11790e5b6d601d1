"""The base class of L2P, DualPrompt and CODA-Prompt, which select prompts by an image's frozen feature.

Prompts are selected per image. LAMDA-PILOT's L2P and DualPrompt take a majority vote over the test batch, which
leaks the stage identity when the test images are sorted by class.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from cilbench.backbone.forward import Attachment
from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.heads import LinearHead
from cilbench.learning.loop import train
from cilbench.learning.losses import new_class_ce_loss
from cilbench.learning.settings import Count, Positive, Schedule, Weight
from cilbench.learning.stage import Stage
from cilbench.methods.base import ADAPTER_STEP_COST, Method, StageSize, estimate_passes


class PromptSettings(Schedule):
    epochs: Count = 5
    lr: Positive = 1e-3
    lr_decay: Literal["cosine", "none"] = "none"
    weight_decay: Weight = 0
    length: Count = 5
    """Number of tokens per prompt."""


class PromptKeySettings(PromptSettings):
    key_weight: Weight = 0.1
    """Weight of the loss that maximizes the cosine similarity between the query and the selected keys."""


def sample_uniform(*shape: int) -> Tensor:
    """Return a tensor of `shape` with values sampled from U(−1, 1)."""
    return torch.empty(shape).uniform_(-1, 1)


class PromptMethod[S: PromptSettings](Method[S]):
    """Trains prompts and a linear head with Adam, on a frozen ViT."""

    reads_frozen_features = False  # `embed` reads them for test images only; `passes` includes that cost

    def __init__(self, settings: S, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.head = LinearHead(backbone.width)

    @abstractmethod
    def select_prompts(self, queries: Tensor) -> tuple[Attachment, Tensor | float]:
        """Return the attachment that holds each image's prompts, and the auxiliary loss.

        Args:
            queries: The images' frozen features, [B, D].
        """

    def grow(self, classes: range) -> None:
        self.head.grow(len(classes))

    def _compute_loss(self, pixels: Tensor, labels: Tensor, classes: range) -> Tensor:
        prompts, auxiliary_loss = self.select_prompts(self.backbone(pixels))
        return new_class_ce_loss(self.head(self.backbone(pixels, prompts)), labels, classes) + auxiliary_loss

    def learn(self, stage: Stage) -> None:
        train(stage, self, partial(self._compute_loss, classes=stage.classes), self.settings, optimizer="adam")

    def embed(self, images: Images) -> Tensor:
        queries = images.features(self.backbone)
        return images.map(lambda pixels, query: self.backbone(pixels, self.select_prompts(query)[0]), queries)

    def scores(self, images: Images) -> Tensor:
        return self.head(self.embed(images))

    def passes(self, stages: Sequence[StageSize]) -> float:
        return estimate_passes(stages, (1 + ADAPTER_STEP_COST) * self.settings.epochs) + stages[-1].test
