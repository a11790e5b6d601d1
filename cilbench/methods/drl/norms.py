"""Normalization layers for the class tokens [B, D] of a stream.

In evaluation mode each uses the statistics of the last batch that it received in training mode.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LastBatchNorm(nn.BatchNorm1d):
    """BatchNorm with a momentum of 1.

    The class token is initially an average of patches, nearly equal for all images. Unless its mean is
    subtracted, a constant output is the easiest way to lower the distillation loss.
    """

    def forward(self, x: Tensor) -> Tensor:
        use_batch = self.training and len(x) > 1  # a single image has no variance
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, use_batch, 1, self.eps)


class BatchRMSNorm(nn.Module):
    """Divides each channel by its root mean square over the batch.

    The mean is not subtracted: in a stage with few classes it holds what distinguishes them from other stages'.
    """

    EPSILON = 1e-6
    rms: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rms = nn.Buffer(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and len(x) > 1):  # a single image would be reduced to its signs
            return x / self.rms
        rms = (x.square().mean(0) + self.EPSILON).sqrt()
        self.rms.copy_(rms.detach())
        return x / rms
