"""DualPrompt (Wang et al., ECCV 2022): shared prefixes in blocks 0-1, and one expert prefix per stage in blocks 2-4."""

import torch
from torch import Tensor, nn

from cilbench.backbone.attachments import PerImagePrefixes
from cilbench.backbone.vit import Backbone
from cilbench.learning.cosine import cosines
from cilbench.learning.heads import append_rows
from cilbench.learning.settings import Count
from cilbench.methods.prompting import PromptKeySettings, PromptMethod, sample_uniform

GENERAL_BLOCK_COUNT = 2
EXPERT_BLOCK_COUNT = 3


class DualPromptSettings(PromptKeySettings):
    batch_size: Count = 24


class DualPrompt(PromptMethod[DualPromptSettings]):
    def __init__(self, settings: DualPromptSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        prefix_shape = 2, settings.length, backbone.width  # attention keys and values
        self.general = nn.Parameter(sample_uniform(GENERAL_BLOCK_COUNT, *prefix_shape))
        self.experts = nn.Parameter(torch.empty(0, EXPERT_BLOCK_COUNT, *prefix_shape))
        self.keys = nn.Parameter(torch.empty(0, backbone.width))

    def grow(self, classes: range) -> None:
        super().grow(classes)
        initial_expert = self.experts[-1:] if classes.start else sample_uniform(1, *self.experts.shape[1:])
        self.experts = append_rows(self.experts, initial_expert)
        self.keys = append_rows(self.keys, sample_uniform(1, self.backbone.width))

    def select_prompts(self, queries: Tensor) -> tuple[PerImagePrefixes, Tensor]:
        """Select the current stage's expert in training, and the expert with the most similar key in evaluation."""
        similarity, batch_shape = cosines(queries, self.keys), (len(queries), -1, -1, -1, -1)
        experts = self.experts[-1].expand(batch_shape) if self.training else self.experts[similarity.argmax(1)]
        prefixes = [*self.general.expand(batch_shape).unbind(1), *experts.unbind(1)]
        return PerImagePrefixes(dict(enumerate(prefixes))), -self.settings.key_weight * similarity[:, -1].mean()
