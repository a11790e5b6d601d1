"""CODA-Prompt (Smith et al., CVPR 2023): an image's prefixes are a weighted sum of components.

The paper divides a fixed pool of 100 components among the stages. Here the pool grows by `components` per stage,
and each benchmark's preset is 100 divided by the stage count of its default split.

Shapes: B images, L blocks, K components, D channels.
"""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from cilbench.backbone.attachments import PerImagePrefixes
from cilbench.backbone.vit import Backbone
from cilbench.learning.cosine import unit
from cilbench.learning.modules import Modules
from cilbench.learning.settings import Count
from cilbench.methods.base import Presets
from cilbench.methods.prompting import PromptMethod, PromptSettings
from cilbench.runtime.device import disable_autocast

PROMPTED_BLOCK_COUNT = 5


def sample_orthonormal_rows(existing_rows: Tensor, row_count: int) -> Tensor:
    """Return random orthonormal rows [L, row_count, D], orthogonal to the last D − row_count existing rows.

    Args:
        existing_rows: The rows already in the pool, [L, K, D].
        row_count: The number of rows to sample per block.
    """
    block_count, existing_count, width = existing_rows.shape
    start_index = max(0, existing_count + row_count - width)
    rows = torch.cat([existing_rows[:, start_index:].cpu(), torch.randn(block_count, row_count, width)], 1)
    return torch.linalg.qr(rows.mT).Q.mT[:, -row_count:].contiguous()


class CODASettings(PromptSettings):
    epochs: Count = 20
    lr_decay: Literal["cosine", "none"] = "cosine"
    batch_size: Count = 128
    length: Annotated[int, Field(gt=0, multiple_of=2)] = 8
    """Number of tokens per prompt. Half are attention keys and half are values."""
    components: Annotated[int, Field(gt=0, le=100)] = 5
    """Number of components added per stage."""


class CODAPrompt(PromptMethod[CODASettings]):
    presets: ClassVar[Presets] = {
        "imagenet-r": {"components": 2},
        "imagenet-a": {"components": 10},
        "omnibenchmark": {"components": 10},
        "vtab": {"components": 20},
    }

    def __init__(self, settings: CODASettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.pool = Modules[nn.ParameterDict]()

    def grow(self, classes: range) -> None:
        super().grow(classes)
        self.pool.requires_grad_(False)
        width = self.backbone.width
        components = nn.ParameterDict()
        for name, size in {"attention": width, "key": width, "prompt": self.settings.length * width}.items():
            existing = self._concat_components(name) if classes.start else torch.empty(PROMPTED_BLOCK_COUNT, 0, size)
            components[name] = sample_orthonormal_rows(existing, self.settings.components)
        self.pool.append(components)

    def _concat_components(self, name: str) -> Tensor:
        return torch.cat([components[name] for components in self.pool], 1)

    def select_prompts(self, queries: Tensor) -> tuple[PerImagePrefixes, float]:
        """Weight component k by cos(q ⊙ A_k, K_k). Two matmuls compute this without a [B, K, D] intermediate."""
        attention = self._concat_components("attention")  # [L, K, D]
        with disable_autocast(queries):
            norms = (queries.square() @ attention.square().mT).sqrt().clamp_min(1e-12)
            weights = queries @ (attention * unit(self._concat_components("key"))).mT / norms  # [L, B, K]
            prefixes = (weights @ self._concat_components("prompt")).unflatten(-1, (2, -1, self.backbone.width))
        return PerImagePrefixes(dict(enumerate(prefixes))), 0
