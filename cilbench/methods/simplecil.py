"""SimpleCIL (Zhou et al., "Revisiting Class-Incremental Learning with Pre-Trained Models", IJCV 2024)."""

from torch import Tensor

from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.cosine import Prototypes
from cilbench.learning.settings import Settings
from cilbench.learning.stage import Stage
from cilbench.methods.base import Method


class SimpleCIL(Method[Settings]):
    """Classifies by the cosine similarity between an image's frozen feature and each class mean."""

    def __init__(self, settings: Settings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.prototypes = Prototypes(backbone.width)

    def learn(self, stage: Stage) -> None:
        self.prototypes.add(stage, self.embed(stage.images))

    def scores(self, images: Images) -> Tensor:
        return self.prototypes(self.embed(images))
