"""DRL's training of one stream per stage, and its scoring with all streams."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.cosine import Prototypes, cosines
from cilbench.learning.heads import CosineHead
from cilbench.learning.loop import train
from cilbench.learning.modules import Modules
from cilbench.learning.scaling import compute_channel_scales
from cilbench.learning.stage import Stage
from cilbench.learning.subspaces import SubspacePrototypes, compute_reweighted_scores
from cilbench.methods.base import Method, StageSize
from cilbench.methods.drl.settings import DRLSettings
from cilbench.methods.drl.stream import Stream, compute_class_tokens


def distillation_loss(features: Tensor, frozen_features: Tensor) -> Tensor:
    """L_kd = 1 − cos(f_t, f_0)"""
    return 1 - F.cosine_similarity(features, frozen_features).mean()


class DRL(Method[DRLSettings]):
    version = 3
    min_loadable_version = 2
    reads_frozen_features = False

    square_sums: Tensor  # [1 + t, D], over the training images that each subspace has encoded

    def __init__(self, settings: DRLSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.streams = Modules[Stream]()
        self.frozen_prototypes = Prototypes(backbone.width)
        self.stream_prototypes = SubspacePrototypes(backbone.width)
        if settings.standardize:
            self.square_sums = nn.Buffer(torch.zeros(1, backbone.width))

    def grow(self, classes: range) -> None:
        self.streams.requires_grad_(False)
        self.streams.append(Stream(self.backbone.card, self.settings))
        self.stream_prototypes.grow(classes)

    def learn(self, stage: Stage) -> None:
        self._train_stream(stage)
        tokens = self._encode_images(stage.images, list(self.streams))
        self._fit_norms(tokens)
        features = self._compute_features(tokens)
        self.frozen_prototypes.add(stage, features[:, 0])
        self.stream_prototypes.add(stage, features[:, 1:])
        if self.settings.standardize:
            self.square_sums = F.pad(self.square_sums, (0, 0, 0, 1)) + features.norm(dim=0).square()

    def _train_stream(self, stage: Stage) -> None:
        settings, stream = self.settings, self.streams.newest
        head = CosineHead(self.backbone.width, len(stage.classes), settings.scale).to(stage.runtime.device)
        source_streams = list(self.streams)[:-1] if settings.is_chained else []
        # Copies in the working precision: autocast would convert the frozen weights at every step.
        active_streams = [*(deepcopy(source).to(stage.runtime.dtype) for source in source_streams), stream]
        if settings.imprint:
            head.imprint_weights(stage, self._fit_norms(self._encode_images(stage.images, active_streams)))

        def encode_pixels(pixels: Tensor) -> Tensor:
            micro_batches = pixels.split(stage.runtime.micro_batch_size)
            return torch.cat([compute_class_tokens(self.backbone, active_streams, x, settings) for x in micro_batches])

        def compute_loss(tokens: Tensor, labels: Tensor) -> Tensor:  # Eq. 10; the norms need the whole batch
            frozen_features = tokens[:, 0].detach()
            features = stream.compute_feature(tokens[:, -1], frozen_features).float()
            loss = settings.classification_loss(head(features), labels - stage.classes.start)
            return loss + settings.distillation * distillation_loss(features, frozen_features)

        train(stage, nn.ModuleList([stream, head]), compute_loss, settings, encode=encode_pixels)
        stage.measures["scale"] = head.scale.item()

    def scores(self, images: Images) -> Tensor:
        settings, features = self.settings, self.embed(images)
        means = torch.cat([self.frozen_prototypes.means[:, None], self.stream_prototypes.means], 1)
        if settings.standardize:
            scales = compute_channel_scales(self.square_sums / self.square_sums.mean(1, keepdim=True))
            features, means = features.mul_(scales), means * scales
        if settings.scoring == "concatenated":
            return cosines(features.flatten(1), means.flatten(1))
        stream_scores = compute_reweighted_scores(
            features[:, 1:], means[:, 1:], self.stream_prototypes.class_ranges, settings.other_weight
        )
        return stream_scores + settings.frozen_weight * cosines(features[:, 0], means[:, 0])

    def embed(self, images: Images) -> Tensor:
        """Return F_t = [f_0 … f_t]: [N, 1 + t, D]. It is not cached, because every stage adds a stream."""
        return self._compute_features(self._encode_images(images, list(self.streams)))

    def _encode_images(self, images: Images, streams: Sequence[Stream]) -> Tensor:
        return images.map(lambda pixels: compute_class_tokens(self.backbone, streams, pixels, self.settings))

    @torch.no_grad()
    def _fit_norms(self, tokens: Tensor) -> Tensor:
        """Set the newest stream's batch statistics to those of `tokens`, and return its features."""
        features = self.streams.newest.train().compute_feature(tokens[:, -1], tokens[:, 0])
        self.streams.newest.eval()
        return features

    @torch.no_grad()
    def _compute_features(self, tokens: Tensor) -> Tensor:
        """Overwrite `tokens` with features: with many stages it is the run's largest tensor."""
        for index, stream in enumerate(self.streams, 1):
            tokens[:, index] = stream.compute_feature(tokens[:, index], tokens[:, 0])
        return tokens

    def passes(self, stages: Sequence[StageSize]) -> float:
        settings = self.settings
        stream_cost = 60 / self.backbone.width  # in ViT passes, including the overhead of its small kernels
        return sum(
            settings.epochs * size.train * (1 + (3 + (t - 1) * settings.is_chained) * stream_cost)
            + ((1 + settings.imprint) * size.train + size.test) * (1 + t * stream_cost)
            for t, size in enumerate(stages, 1)
        )
