"""The built-in attachments: trainable modules that modify the frozen ViT's forward pass.

Class names and public attribute names enter cache keys (see `fingerprint`), so renaming them invalidates caches.

Shapes: B images, P prompts, D channels.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cilbench.backbone.card import ModelCard
from cilbench.backbone.forward import Attachment, split_heads
from cilbench.backbone.weights import load_vit
from cilbench.runtime.dropout import Dropout


def build_bottleneck(width: int, hidden_width: int, dropout: float = 0) -> nn.Sequential:
    """Build Up(Dropout(ReLU(Down(x)))).

    Args:
        width: The input and output width.
        hidden_width: The output width of Down.
        dropout: The dropout probability.
    """
    return nn.Sequential(nn.Linear(width, hidden_width), nn.ReLU(), Dropout(dropout), nn.Linear(hidden_width, width))


class ParallelAdapter(Attachment):
    """AdaptFormer (Chen et al. 2022): a bottleneck B parallel to every MLP, h + MLP(LN(h)) + 0.1 · B(h).

    B reads h before the LayerNorm. Its output is zero at initialization.

    Args:
        card: The backbone's model card.
        width: The bottleneck's hidden width.
    """

    SCALE = 0.1
    DROPOUT = 0.1

    def __init__(self, card: ModelCard, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(build_bottleneck(card.width, width, self.DROPOUT) for _ in range(card.depth))
        for name, parameter in self.blocks.named_parameters():
            if not name.endswith(".0.weight"):  # Down's weight keeps PyTorch's Kaiming-uniform initialization.
                nn.init.zeros_(parameter)

    def beside_mlp(self, block: int, h: Tensor, mlp: Tensor) -> Tensor:
        return mlp.add(self.blocks[block](h), alpha=self.SCALE)


class ScaleAndShift(Attachment):
    """SSF (Lian et al. 2022): γ ⊙ x + β after the patch embedding and every LayerNorm and linear layer.

    Args:
        card: The backbone's model card.
    """

    adjusts_layers = True
    INIT_STD = 0.02

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        d = card.width
        layer_widths = {"norm1": d, "qkv": 3 * d, "proj": d, "norm2": d, "fc1": card.hidden, "fc2": d}
        widths = {f"{block}_{layer}": width for block in range(card.depth) for layer, width in layer_widths.items()}
        widths |= {"patch": d, "norm": d}
        self.scale = nn.ParameterDict({site: 1 + self.INIT_STD * torch.randn(width) for site, width in widths.items()})
        self.shift = nn.ParameterDict({site: self.INIT_STD * torch.randn(width) for site, width in widths.items()})

    def adjust(self, site: str, x: Tensor) -> Tensor:
        # Computed as x + (γ − 1) x + β, because bf16 would round γ ≈ 1 to multiples of 1 / 128.
        return torch.addcmul(x + self.shift[site].to(x.dtype), x, (self.scale[site] - 1).to(x.dtype))


class VisualPrompts(Attachment):
    """VPT (Jia et al. 2022): learned prompt tokens appended to the image tokens.

    Args:
        card: The backbone's model card.
        count: The number of prompt tokens.
        deep: If True, each block replaces the prompts with its own. If False, only the first block inserts them.
    """

    def __init__(self, card: ModelCard, count: int, *, deep: bool) -> None:
        super().__init__()
        self.image_tokens = card.tokens
        self.prompts = nn.Parameter(torch.zeros(card.depth if deep else 1, count, card.width))

    def tokens(self, block: int, x: Tensor) -> Tensor:
        if block >= len(self.prompts):
            return x
        return torch.cat([x[:, : self.image_tokens], self.prompts[block].expand(len(x), -1, -1)], 1)


class PerImagePrompts(Attachment):
    """Prompt tokens inserted after the class token. The feature is the mean of their outputs.

    Args:
        prompts: [B, P, D], selected per image.
    """

    def __init__(self, prompts: Tensor) -> None:
        super().__init__()
        self.prompts, self.readout = prompts, slice(1, 1 + prompts.shape[1])

    def tokens(self, block: int, x: Tensor) -> Tensor:
        return x if block else torch.cat([x[:, :1], self.prompts, x[:, 1:]], 1)


class PerImagePrefixes(Attachment):
    """Prefix tuning: additional attention keys and values.

    Args:
        prefixes: Maps a block index to its keys and values [B, 2, P, D], selected per image.
    """

    def __init__(self, prefixes: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.prefixes = prefixes

    def keys_and_values(self, block: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if block not in self.prefixes:
            return k, v
        keys, values = (split_heads(prefix, k.shape[1]) for prefix in self.prefixes[block].to(v.dtype).unbind(1))
        return torch.cat([keys, k], 2), torch.cat([values, v], 2)


class AllWeights(Attachment):
    """Full fine-tuning: a trainable copy of the ViT that runs instead of the frozen one.

    Args:
        card: The backbone's model card.
    """

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.vit = load_vit(card)
