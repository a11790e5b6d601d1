"""The base class of APER, RanPAC and NC-PTM."""

from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from cilbench.backbone.forward import Attachment
from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.settings import Settings
from cilbench.learning.stage import Stage
from cilbench.learning.tuning import Tuning, tune
from cilbench.methods.base import ADAPTER_STEP_COST, Method, StageSize


class FirstStageTuningMethod[S: Settings](Method[S]):
    """Tunes an attachment in the first stage only, then fits a head on cached features at every stage."""

    def __init__(self, settings: S, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        # Built before any other use of the RNG, so that methods with equal tuning settings have equal initial
        # weights and share one entry of the tuning cache.
        self.attached = self.build_attachment()
        self.reads_frozen_features = self.attached is None

    @abstractmethod
    def build_attachment(self) -> Attachment | None:
        """Return the attachment to tune, or None to use the frozen features."""

    @property
    def tuning_settings(self) -> Tuning:
        """The subset of the settings that is passed to `tune`."""
        return Tuning(**self.settings.model_dump(include=set(Tuning.model_fields)))

    @abstractmethod
    def fit_head(self, stage: Stage, features: Tensor) -> None:
        """Update the classifier with one stage's classes.

        Args:
            stage: The current stage.
            features: The result of `extract_features` for `stage.images`, [N, D].
        """

    def learn(self, stage: Stage) -> None:
        if stage.index == 0 and self.attached is not None:
            tune(stage, self.backbone, self.attached, self.tuning_settings)
        self.fit_head(stage, self.extract_features(stage.images))

    def extract_features(self, images: Images) -> Tensor:
        """Return the cached features [N, D] of `images`, from the tuned encoder if there is an attachment."""
        return images.features(self.backbone if self.attached is None else self.backbone.with_attachment(self.attached))

    def embed(self, images: Images) -> Tensor:
        return self.extract_features(images)

    def passes(self, stages: Sequence[StageSize]) -> float:
        if self.attached is None:
            return 0
        return (
            ADAPTER_STEP_COST * self.tuning_settings.epochs * stages[0].train
            + sum(size.train for size in stages)
            + stages[-1].test
        )
