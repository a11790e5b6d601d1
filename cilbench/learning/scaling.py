"""Weights that equalize the channels of features and the classes of a training set."""

from torch import Tensor

from cilbench.learning.losses import make_target_mask


def compute_channel_scales(mean_squares: Tensor) -> Tensor:
    """Return 1 / RMS for each channel, given their `mean_squares` [..., D].

    A few channels of a ViT's feature are several times larger than the rest, and would dominate a cosine or an L2
    penalty. The RMS is bounded below, relative to the other channels, for a channel that is always zero.
    """
    return (mean_squares + 1e-6 * mean_squares.mean(-1, keepdim=True)).rsqrt()


def compute_class_weights(labels: Tensor, class_count: int, power: float) -> Tensor:
    """Return n^−`power` for each class with n of `labels`: [class_count]. A power of 1 balances the classes."""
    return make_target_mask(labels, labels.new_empty(0, class_count)).sum(0).float().pow(-power)
