"""The Feature Compression Module and its fixed classifier."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.learning.cosine import unit
from cilbench.methods.ncptm.collapse import build_simplex_etf, logsum_loss, mixup_cross_entropy, sample_mixup_weight
from cilbench.methods.ncptm.settings import NCPTMSettings
from cilbench.runtime.device import disable_autocast
from cilbench.runtime.dropout import Dropout


def build_compression_module(width: int, output: int, settings: NCPTMSettings) -> nn.Sequential:
    """Return P in Eq. 4, from `width` to `output` channels."""
    if settings.module == "linear":
        return nn.Sequential(nn.Linear(width, output))
    return nn.Sequential(
        Dropout(settings.input_dropout),
        nn.Linear(width, settings.hidden, bias=False),  # BatchNorm would cancel a bias
        nn.BatchNorm1d(settings.hidden),
        nn.ReLU(),
        Dropout(settings.hidden_dropout),
        nn.Linear(settings.hidden, output, bias=False),
        nn.BatchNorm1d(output),
    )


class CompressionHead(nn.Module):
    """The module and a classifier for up to `output` classes.

    Class k always uses row k of one fixed matrix, so with `warm_start` the frame changes little between stages.
    """

    def __init__(self, width: int, output: int, settings: NCPTMSettings) -> None:
        super().__init__()
        self.settings, self.capacity, self.class_count = settings, output, 0
        self.module = build_compression_module(width, output, settings)
        directions = torch.randn(output, output)
        if settings.classifier == "etf":
            directions = torch.linalg.qr(directions).Q.contiguous()
        self.directions = nn.Parameter(directions) if settings.classifier == "learned" else nn.Buffer(directions)

    @property
    def classifier(self) -> Tensor:
        """The unit class vectors [K, D]."""
        rows = self.directions[: self.class_count]
        return build_simplex_etf(rows) if self.settings.classifier == "etf" else unit(rows)

    def compress_features(self, features: Tensor) -> Tensor:
        """Return the module's unit-length outputs for `features`."""
        return unit(self.module(features))

    def compute_loss(self, features: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
        """Eq. 8: ξ · L_ce + L_ocl, with `class_weights` [K] in the cross-entropy."""
        settings, outputs, classifier = self.settings, self.compress_features(features), self.classifier
        with disable_autocast(outputs):
            logits = outputs @ (classifier.T / settings.temperature)
        if settings.mixup:
            loss = settings.ce_weight * mixup_cross_entropy(
                logits, labels, sample_mixup_weight(logits.device), class_weights
            )
        else:
            loss = settings.ce_weight * F.cross_entropy(logits, labels, class_weights)
        return loss + logsum_loss(outputs, classifier[labels], settings.power) if settings.logsum else loss
