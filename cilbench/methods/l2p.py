"""L2P (Wang et al., "Learning to Prompt for Continual Learning", CVPR 2022): one pool of prompts for all stages."""

from typing import Self

from pydantic import model_validator
from torch import Tensor, nn

from cilbench.backbone.attachments import PerImagePrompts
from cilbench.backbone.vit import Backbone
from cilbench.learning.cosine import cosines
from cilbench.learning.settings import Count, Positive
from cilbench.methods.prompting import PromptKeySettings, PromptMethod, sample_uniform


class L2PSettings(PromptKeySettings):
    lr: Positive = 1.875e-3
    batch_size: Count = 16
    pool: Count = 10
    """Number of prompts in the pool."""
    top: Count = 5
    """Number of prompts selected per image."""

    @model_validator(mode="after")
    def _validate_top(self) -> Self:
        if self.top > self.pool:
            raise ValueError(f"top={self.top} must not exceed pool={self.pool}")
        return self


class L2P(PromptMethod[L2PSettings]):
    def __init__(self, settings: L2PSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.keys = nn.Parameter(sample_uniform(settings.pool, backbone.width))
        self.prompts = nn.Parameter(sample_uniform(settings.pool, settings.length, backbone.width))

    def select_prompts(self, queries: Tensor) -> tuple[PerImagePrompts, Tensor]:
        similarity, prompt_indices = cosines(queries, self.keys).topk(self.settings.top)
        vit = self.backbone.vit
        class_position_embedding = 0 if vit.no_embed_class else vit.pos_embed[:, :1]
        prompts = self.prompts.index_select(0, prompt_indices.flatten()).view(len(queries), -1, self.backbone.width)
        key_loss = -self.settings.key_weight * similarity.sum(1).mean()
        return PerImagePrompts(prompts + class_position_embedding), key_loss
