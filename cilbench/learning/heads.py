"""Trained classifiers that can be extended with new classes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.learning.cosine import class_means, cosines, unit
from cilbench.learning.stage import Stage
from cilbench.runtime.device import disable_autocast


def append_rows(rows: Tensor, new_rows: Tensor) -> nn.Parameter:
    """Return a new parameter that holds `rows` followed by `new_rows`."""
    return nn.Parameter(torch.cat([rows.detach(), new_rows.detach().to(rows)]))


class CosineHead(nn.Module):
    """z = s · cos(w, f), with w and the scale s learned.

    Args:
        width: Channels of a feature.
        classes: Initial number of classes.
        scale: Initial value of s.
    """

    INITIAL_NORM = 3**-0.5  # of a row of nn.Linear; a cosine's gradient is inversely proportional to it

    def __init__(self, width: int, classes: int = 0, scale: float = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, width))
        self.scale = nn.Parameter(torch.tensor(float(scale)))
        if classes:
            self.grow(classes)

    def grow(self, classes: int) -> None:
        """Add weights for `classes` more classes."""
        self.weight = append_rows(self.weight, nn.Linear(self.weight.shape[1], classes, bias=False).weight)

    @torch.no_grad()
    def imprint_weights(self, stage: Stage, features: Tensor) -> None:
        """Point each class's w at its centered mean of `features`, which has a row per image of `stage`."""
        if len(stage.classes) > 1:  # the centered mean of a single class is zero
            self.weight.copy_(unit(class_means(stage, features - features.mean(0))) * self.INITIAL_NORM)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * cosines(features, self.weight)


class LinearHead(nn.Module):
    """z = W f + b, for features of `width` channels. It starts with no classes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(0, width)), nn.Parameter(torch.empty(0))

    def grow(self, classes: int) -> None:
        """Add weights and biases for `classes` more classes."""
        layer = nn.Linear(self.weight.shape[1], classes)
        self.weight, self.bias = append_rows(self.weight, layer.weight), append_rows(self.bias, layer.bias)

    def forward(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            return F.linear(features.float(), self.weight, self.bias)
