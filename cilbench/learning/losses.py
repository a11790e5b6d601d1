"""Classification losses. Each takes logits [B, C] and labels [B], and returns the mean over the batch."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from cilbench.learning.settings import Settings, Weight

MASKED_LOGIT = -1e4  # Negligible in a softmax. Unlike −∞, it keeps gradients finite when a stage has one class.


def margin_ce_loss(
    logits: Tensor, labels: Tensor, anchor: float, negative_anchor: float, negative_weight: float
) -> Tensor:
    """Return DRL's Margin-CE (Eq. 5 to 9): softplus(k − z_y) + λ · softplus(logsumexp of the other logits − k⁻).

    Args:
        logits: z, [B, C].
        labels: y, [B].
        anchor: k.
        negative_anchor: k⁻. The paper uses −k.
        negative_weight: λ.
    """
    is_target = make_target_mask(labels, logits)
    positive_loss = F.softplus(anchor - (logits * is_target).sum(1))
    negative_loss = F.softplus(logits.masked_fill(is_target, MASKED_LOGIT).logsumexp(1) - negative_anchor)
    return (positive_loss + negative_weight * negative_loss).mean()


def new_class_ce_loss(logits: Tensor, labels: Tensor, classes: range) -> Tensor:
    """Return the cross-entropy over the new classes only, so that the logits of old classes get no gradient.

    Args:
        logits: [B, classes.stop].
        labels: [B], each in `classes`.
        classes: The stage's new labels.
    """
    return F.cross_entropy(logits[:, classes.start :], labels - classes.start)


def make_target_mask(labels: Tensor, logits: Tensor) -> Tensor:
    """Return `labels` one-hot, as booleans shaped like `logits`. Unlike `F.one_hot`, this never synchronizes."""
    return labels[:, None] == torch.arange(logits.shape[1], device=logits.device)


class LossSettings(Settings):
    """The settings of the classification loss."""

    loss: Literal["ce", "margin-ce", "ce+bce"] = "ce"
    """Cross-entropy, DRL's Margin-CE, or cross-entropy plus one-vs-rest binary cross-entropy."""
    anchor: Weight = 2
    """Margin-CE's logit anchor k."""
    negative_weight: Weight = 2
    """Margin-CE's weight λ on the negative term."""
    negative_anchor: Literal["-k", "+k"] = "-k"
    """Margin-CE's anchor for the non-target logits. The paper specifies −k."""

    def classification_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the configured loss of `logits` [B, C] and `labels` [B]."""
        if self.loss == "margin-ce":
            sign = -1 if self.negative_anchor == "-k" else 1
            return margin_ce_loss(logits, labels, self.anchor, sign * self.anchor, self.negative_weight)
        loss = F.cross_entropy(logits, labels)
        if self.loss == "ce+bce":
            return loss + F.binary_cross_entropy_with_logits(logits, make_target_mask(labels, logits).to(logits.dtype))
        return loss
