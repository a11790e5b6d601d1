"""A linear probe on the frozen features of all classes so far.

It is not an upper bound: a nonlinear head on the same features, such as RanPAC's, can be more accurate.
"""

from typing import Annotated, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.heads import LinearHead
from cilbench.learning.loop import Features, train
from cilbench.learning.modules import Modules
from cilbench.learning.replay import FeatureBuffer, concat_batches
from cilbench.learning.scaling import compute_channel_scales, compute_class_weights
from cilbench.learning.settings import Count, Legacy, Schedule, Weight
from cilbench.learning.stage import Stage
from cilbench.methods.base import Method


class JointSettings(Schedule):
    batch_size: Count = 256
    standardize: Annotated[bool, Legacy(False)] = True
    """Scale each channel to a root mean square of 1, and start from zero weights."""
    penalty: Annotated[Weight, Legacy(0)] = 100
    """λ in the penalty λ |W|² / 2N for N training images, so that small datasets are regularized more."""
    class_balance: Annotated[Weight, Legacy(0)] = 0.5
    """Exponent of the class weights: the loss of a class with n images has weight n ** -class_balance."""


class Joint(Method[JointSettings]):
    version = 2
    min_loadable_version = 1
    caveat: ClassVar[str] = "stores every training image's feature"

    def __init__(self, settings: JointSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.memory = Modules[FeatureBuffer]()

    def grow(self, classes: range) -> None:
        self.memory.append(FeatureBuffer())
        self.head = LinearHead(self.backbone.width)  # from scratch, so that old classes have no advantage
        self.head.grow(classes.stop)
        if self.settings.standardize:
            nn.init.zeros_(self.head.weight)

    def learn(self, stage: Stage) -> None:
        settings = self.settings
        self.memory.newest.store_features(stage, self.embed(stage.images))
        features, labels = concat_batches([buffer.get_features() for buffer in self.memory])
        scales = compute_channel_scales(features.square().mean(0)) if settings.standardize else 1
        features = features * scales
        class_weights = compute_class_weights(labels, stage.classes.stop, settings.class_balance)

        def compute_loss(batch_features: Tensor, batch_labels: Tensor) -> Tensor:
            penalty = settings.penalty / (2 * len(labels)) * self.head.weight.square().sum()
            return F.cross_entropy(self.head(batch_features), batch_labels, class_weights) + penalty

        train(stage, self.head, compute_loss, settings, features=Features(len(labels), lambda: (features, labels)))
        with torch.no_grad():
            self.head.weight.mul_(scales)  # the head now takes unscaled features

    def scores(self, images: Images) -> Tensor:
        return self.head(self.embed(images))
