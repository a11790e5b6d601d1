"""The geometry of neural collapse: the simplex ETF, the losses toward it, and the collapse metrics.

Shapes: B examples, K classes, D channels.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from cilbench.learning.losses import make_target_mask
from cilbench.runtime.device import to_float64


def build_simplex_etf(rotation: Tensor) -> Tensor:
    """Eq. 1: from K orthonormal rows [K, D], K unit vectors at cosine −1 / (K − 1) to each other."""
    k = len(rotation)
    return rotation if k == 1 else math.sqrt(k / (k - 1)) * (rotation - rotation.mean(0))


def mixup_cross_entropy(
    logits: Tensor, labels: Tensor, mixup_weight: Tensor, class_weights: Tensor | None = None
) -> Tensor:
    """Eq. 5 and 6, pairing each example with its neighbor in the shuffled batch.

    Logits are linear in the module's output, so mixing them equals mixing the outputs.
    """
    log_p = torch.lerp(logits.roll(1, 0), logits, mixup_weight).log_softmax(1)
    return torch.lerp(
        F.nll_loss(log_p, labels.roll(1), class_weights), F.nll_loss(log_p, labels, class_weights), mixup_weight
    )


def sample_mixup_weight(device: torch.device) -> Tensor:
    """Return one sample of Beta(½, ½), generated on `device`."""
    return (torch.rand((), device=device) * (math.pi / 2)).sin().square()


def logsum_loss(outputs: Tensor, targets: Tensor, power: float) -> Tensor:
    """Eq. 7: log Σ |z − e|^α, summed over the batch and the channels."""
    distance = (outputs - targets).square().pow(power / 2) if power >= 2 else (outputs - targets).abs().pow(power)
    return (distance.sum() + 1e-12).log()


def compute_collapse_metrics(outputs: Tensor, labels: Tensor, classifier: Tensor) -> dict[str, float]:
    """NC1 to NC3, each zero at full collapse (Papyan et al. 2020; Zhu et al. 2021), for K ≥ 2.

    NC1 = tr(Σ_W Σ_B⁺) / K. NC2 is the distance of the centered class means' Gram matrix from a
    simplex's, and NC3 that of the classifier from those means, with each scaled to unit norm.
    """
    outputs, classifier, k = to_float64(outputs), to_float64(classifier), len(classifier)
    labels = labels.to(outputs.device)
    membership = make_target_mask(labels, classifier.T).double()  # [B, K]
    means = membership.T @ outputs / membership.sum(0)[:, None]
    centered, residuals = means - means.mean(0), outputs - means[labels]
    within, between = residuals.T @ residuals / len(residuals), centered.T @ centered / k

    def compute_distance(a: Tensor, b: Tensor) -> float:
        return torch.dist(F.normalize(a.flatten(), dim=0), F.normalize(b.flatten(), dim=0)).item()

    return {
        "nc1": (within * torch.linalg.pinv(between, rtol=1e-8, hermitian=True)).sum().item() / k,
        "nc2": compute_distance(centered @ centered.T, torch.eye(k).to(centered) - 1 / k),
        "nc3": compute_distance(classifier, centered),
    }
