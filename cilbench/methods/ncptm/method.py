"""NC-PTM's training stage, and its two replay memories."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from cilbench.backbone.attachments import ParallelAdapter
from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.loop import Features, train
from cilbench.learning.modules import Modules
from cilbench.learning.replay import ClassGaussians, FeatureBuffer, concat_batches
from cilbench.learning.scaling import compute_class_weights
from cilbench.learning.stage import Batch, Stage
from cilbench.learning.tuning import Tuning
from cilbench.methods.base import Presets, StageSize
from cilbench.methods.first_stage import FirstStageTuningMethod
from cilbench.methods.ncptm.collapse import compute_collapse_metrics
from cilbench.methods.ncptm.head import CompressionHead
from cilbench.methods.ncptm.settings import ClassMemorySettings, NCPTMSettings


class NCPTM[S: NCPTMSettings](FirstStageTuningMethod[S]):
    version = 2
    min_loadable_version = 1
    presets: ClassVar[Presets] = {"omnibenchmark": {"output": 512}}  # `output` must be at least its 300 classes

    def __init__(self, settings: S, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.head = CompressionHead(backbone.width, settings.output, settings)

    def build_attachment(self) -> ParallelAdapter | None:
        return ParallelAdapter(self.backbone.card, self.settings.adapter_width) if self.settings.adapter else None

    @property
    def tuning_settings(self) -> Tuning:
        settings = self.settings
        return Tuning(epochs=settings.adapter_epochs, lr=settings.adapter_lr, batch_size=settings.adapter_batch_size)

    @abstractmethod
    def build_replay_sampler(self, stage: Stage, features: Tensor) -> Callable[[], Batch]:
        """Store `features` of `stage`, and return a function that samples one epoch of all classes."""

    @abstractmethod
    def count_replay_samples(self, stages: Sequence[StageSize]) -> int:
        """Return the number of features per epoch in the last of `stages`."""

    def grow(self, classes: range) -> None:
        if not self.settings.warm_start or classes.stop > self.head.capacity:  # an ETF needs one channel per class
            width_increment = self.settings.output
            self.head = CompressionHead(
                self.backbone.width, -(-classes.stop // width_increment) * width_increment, self.settings
            )
        self.head.class_count = classes.stop

    def fit_head(self, stage: Stage, features: Tensor) -> None:
        settings, class_count = self.settings, stage.classes.stop
        sample_replay = self.build_replay_sampler(stage, features)
        if class_count == 1:  # the loss is undefined for a single class
            return
        examples, labels = sample_replay()
        class_weights = compute_class_weights(labels, class_count, settings.class_balance)
        compute_loss = partial(self.head.compute_loss, class_weights=class_weights)
        train(stage, self.head, compute_loss, settings, optimizer="adam", features=Features(len(labels), sample_replay))
        with torch.no_grad():
            stage.measures |= compute_collapse_metrics(
                self.head.compress_features(examples), labels, self.head.classifier
            )

    def embed(self, images: Images) -> Tensor:
        return self.head.compress_features(self.extract_features(images))

    def scores(self, images: Images) -> Tensor:
        return self.embed(images) @ self.head.classifier.T

    def passes(self, stages: Sequence[StageSize]) -> float:
        settings = self.settings
        example_count = settings.epochs * sum(self.count_replay_samples(stages[:t]) for t in range(1, len(stages) + 1))
        flops = example_count * 18 * settings.hidden * (self.backbone.width + settings.output)
        return super().passes(stages) + flops / self.backbone.card.flops


class FullMemoryNCPTM(NCPTM[NCPTMSettings]):
    caveat: ClassVar[str] = "stores every training image's feature"

    def __init__(self, settings: NCPTMSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.memory = Modules[FeatureBuffer]()

    def grow(self, classes: range) -> None:
        super().grow(classes)
        self.memory.append(FeatureBuffer())

    def build_replay_sampler(self, stage: Stage, features: Tensor) -> Callable[[], Batch]:
        self.memory.newest.store_features(stage, features)
        all_examples = concat_batches([buffer.get_features() for buffer in self.memory])
        return lambda: all_examples

    def count_replay_samples(self, stages: Sequence[StageSize]) -> int:
        return sum(size.train for size in stages)


class ClassMemoryNCPTM(NCPTM[ClassMemorySettings]):
    def __init__(self, settings: ClassMemorySettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.memory = Modules[ClassGaussians]()

    def grow(self, classes: range) -> None:
        super().grow(classes)
        self.memory.append(ClassGaussians(classes))

    def build_replay_sampler(self, stage: Stage, features: Tensor) -> Callable[[], Batch]:
        *previous, newest = self.memory
        newest.fit_features(stage, features)
        sample_count, class_features, class_labels = (
            self.settings.draws,
            stage.by_class(features),
            stage.by_class(stage.labels),
        )

        def sample_new_classes() -> list[Batch]:
            match self.settings.new_classes:
                case "real":
                    return [(features, stage.labels)]
                case "drawn":
                    return [newest.sample_features(sample_count)]
                case "resampled":
                    indices = (torch.randint(len(y), (sample_count,), device=y.device) for y in class_labels)
                    return [(x[i], y[i]) for x, y, i in zip(class_features, class_labels, indices, strict=True)]

        return lambda: concat_batches(
            [gaussians.sample_features(sample_count) for gaussians in previous] + sample_new_classes()
        )

    def count_replay_samples(self, stages: Sequence[StageSize]) -> int:
        return self.settings.draws * stages[-1].classes.stop
