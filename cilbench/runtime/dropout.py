"""Dropout with a faster CPU implementation."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):  # The class name enters attachment fingerprints: renaming it invalidates caches.
    """Dropout that splits each 64-bit random integer into four 16-bit samples on the CPU.

    `nn.Dropout` generates one random number per element on a single thread, which takes half of a training step of
    NC-PTM's head. Here the probability `p` has a resolution of 1 / 65,536.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        samples = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        keep_mask = samples[: x.numel()].view(x.shape) >= int(self.p * 2**16) - 2**15
        return x * keep_mask.to(x.dtype) / (1 - self.p)
