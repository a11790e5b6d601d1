"""Learning without Forgetting (Li and Hoiem, ECCV 2016): fine-tuning with distillation of the old classes' logits."""

from copy import deepcopy

import torch
from torch import Tensor
from torch.nn import functional as F

from cilbench.learning.losses import new_class_ce_loss
from cilbench.learning.settings import Positive, Weight
from cilbench.learning.stage import Stage
from cilbench.learning.trainer import LossFunction
from cilbench.methods.finetune import FinetuneSettings, LinearHeadFinetuning


def distillation_loss(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Return the batch mean of −Σ softmax(z_teacher / τ) · log softmax(z / τ), without the factor τ².

    Args:
        logits: z, the student's logits for the old classes, [B, C].
        teacher_logits: z_teacher, [B, C].
        temperature: τ.
    """
    return F.cross_entropy(logits / temperature, (teacher_logits / temperature).softmax(1))


class LwFSettings(FinetuneSettings):
    distillation: Weight = 3
    """Weight of the distillation loss."""
    temperature: Positive = 4
    """τ, the softmax temperature of the distillation loss."""


class LwF(LinearHeadFinetuning[LwFSettings]):
    def build_loss(self, stage: Stage) -> LossFunction:
        if stage.index == 0:
            return super().build_loss(stage)
        settings, old_classes = self.settings, slice(stage.classes.start)
        teacher_network, teacher_head = deepcopy((self.network, self.head))

        def compute_loss(pixels: Tensor, labels: Tensor) -> Tensor:
            with torch.no_grad():
                teacher_logits = teacher_head(self.backbone(pixels, teacher_network))[:, old_classes]
            logits = self.head(self.encode(pixels))
            distillation = distillation_loss(logits[:, old_classes], teacher_logits, settings.temperature)
            return new_class_ce_loss(logits, labels, stage.classes) + settings.distillation * distillation

        return compute_loss
