"""The Incremental Parallel Adapter (section 3.2): a side stream of tokens parallel to the ViT's.

Shapes: B images, N tokens, D channels, H heads, r bottleneck channels.
"""

from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.backbone.attachments import build_bottleneck
from cilbench.backbone.card import ModelCard
from cilbench.backbone.forward import Attention, merge_heads, split_heads
from cilbench.backbone.vit import Backbone
from cilbench.methods.drl.norms import BatchRMSNorm, LastBatchNorm
from cilbench.methods.drl.settings import DRLSettings
from cilbench.runtime.device import disable_autocast


class BlockOutput(NamedTuple):
    """A block's output and its LayerNorm, which the next block and the next stream's gate share.

    The norm has no affine parameters, because a linear layer follows it.
    """

    raw: Tensor
    normed: Tensor


def mix_tokens(attention: Attention, values: Tensor) -> Tensor:
    """u = A · v, where each head's map [B, H, N, N] mixes its own slice of the channels of `values`."""
    return merge_heads(attention(split_heads(values, attention.q.shape[1])))


def apply_transfer_gate(u: Tensor, source: Tensor, mask: Tensor) -> Tensor:
    """e = (1 − M) u + M s"""
    return torch.lerp(u, source, mask)


def _zero_parameters(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


class StreamBlock(nn.Module):
    """An adapter and, if `gated`, a transfer gate. Only the last block has no gate."""

    def __init__(self, width: int, settings: DRLSettings, *, gated: bool) -> None:
        super().__init__()
        self.settings = settings
        self.adapter = build_bottleneck(width, settings.width)
        if settings.attention == "learned":
            self.qkv = nn.Linear(width, 3 * width)
        if gated and settings.fusion in ("gate", "source-gate"):
            self.gate = build_bottleneck(width, settings.width)
            _zero_parameters(self.gate[-1])  # M starts at 0.5
        if settings.residual and not gated:
            _zero_parameters(self.adapter[-1])

    def project_down(self, e: BlockOutput) -> Tensor:
        """Return the adapter's hidden activations ReLU(Down(LN(e))): [B, N, r]."""
        return self.adapter[0](e.normed).relu()

    def apply_attention(self, hidden: Tensor, attention: Attention) -> Tensor:
        """Return A · Up(hidden). In the last block the map has only the class token's row."""
        values = self.adapter[-1](hidden)
        if self.settings.attention != "reused":
            _, head_count, query_count, _ = attention.q.shape
            q, k, values = self.qkv(values).chunk(3, -1) if self.settings.attention == "learned" else [values] * 3
            attention = Attention(split_heads(q[:, :query_count], head_count), split_heads(k, head_count))
        return mix_tokens(attention, values)

    def project_up(self, mixed: Tensor) -> Tensor:
        """Apply each head's slice of Up to that head's hidden activations: [B, N, H, r] -> [B, N, D]."""
        weight, bias = self.adapter[-1].parameters()
        images = mixed.flatten(2).unsqueeze(1).permute(0, 3, 1, 2)  # [B, H · r, 1, N], channels last
        return F.conv2d(images, weight[..., None, None], bias, groups=mixed.shape[2]).squeeze(2).mT

    def fuse_source(self, u: Tensor, source: BlockOutput) -> Tensor:
        """Combine the attention output `u` with `source`, as `settings.fusion` selects."""
        match self.settings.fusion:
            case "gate":
                return apply_transfer_gate(u, source.raw, self.gate(source.normed).sigmoid())
            case "source-gate":
                return u + self.gate(source.normed).sigmoid() * source.raw
            case "sum":
                return u + source.raw
            case "none":
                return u


def apply_attention_batched(
    blocks: Sequence[StreamBlock], hidden_states: Sequence[Tensor], attention: Attention
) -> Iterator[Tensor]:
    """Yield `apply_attention` of each of `blocks` on its item of `hidden_states`.

    The map's rows sum to one, so A · Up(h) = Up(A · h). All heads mix the same h and all streams use the same A,
    so where `attention` is materialized, one large matmul replaces a small one per head and stream.
    """
    pairs = list(zip(blocks, hidden_states, strict=True))
    if attention.probabilities is None or blocks[0].settings.attention != "reused":
        yield from (block.apply_attention(hidden, attention) for block, hidden in pairs)
        return
    by_token = attention.probabilities.transpose(1, 2).flatten(1, 2)  # [B, N · H, N]
    for _, group in groupby(pairs, lambda pair: pair[1].requires_grad):  # the backward pass skips frozen streams
        group_blocks, group_states = zip(*group, strict=True)
        mixed = (by_token @ torch.cat(group_states, -1)).unflatten(1, (-1, attention.probabilities.shape[1]))
        yield from map(StreamBlock.project_up, group_blocks, mixed.chunk(len(group_states), -1), strict=True)


class Stream(nn.Module):
    """One stage's blocks, and the two linear layers that replace the last block's MLP."""

    def __init__(self, card: ModelCard, settings: DRLSettings) -> None:
        super().__init__()
        width, hidden_width = card.width, max(1, round(settings.hidden_ratio * card.width))
        norm = nn.LayerNorm if settings.norms else nn.Identity
        input_norm = LastBatchNorm if settings.norms and settings.batch_norm else norm
        self.is_residual = settings.residual
        self.blocks = nn.ModuleList(
            StreamBlock(width, settings, gated=index < card.depth - 1) for index in range(card.depth)
        )
        self.output = nn.Sequential(
            input_norm(width), nn.Linear(width, hidden_width), nn.GELU(), nn.Linear(hidden_width, width), norm(width)
        )
        if self.is_residual:
            self.token_norm, self.frozen_norm = BatchRMSNorm(width), BatchRMSNorm(width)
            _zero_parameters(self.output[-2])

    def compute_feature(self, token: Tensor, frozen_feature: Tensor) -> Tensor:
        """Return f_t [B, D] from the stream's class `token` and the ViT's feature f_0."""
        if not self.is_residual:
            return self.output(token)
        x = self.token_norm(token) + self.frozen_norm(frozen_feature)
        return self.output[-1](x + self.output[:-1](x))


def compute_class_tokens(
    backbone: Backbone, streams: Sequence[Stream], pixels: Tensor, settings: DRLSettings
) -> Tensor:
    """Return the ViT's feature f_0 and the class token of each of `streams`, from one pass: [B, 1 + t, D].

    The streams advance block by block with the ViT. Between blocks each holds only its r hidden channels, so the
    working set fits a CPU's cache for any number of streams. No gradient reaches the ViT, which therefore keeps no
    activations for a backward pass.
    """
    blocks_by_depth = list(zip(*(stream.blocks for stream in streams), strict=True))  # [L][t]
    last_depth, depths = len(blocks_by_depth) - 1, count()
    hidden_states: dict[int, Tensor] = {}  # by stream index
    skip_inputs: dict[int, Tensor] = {}
    class_tokens: list[Tensor] = []

    def normalize_tokens(x: Tensor) -> BlockOutput:
        x = x.to(backbone.runtime.dtype)
        with disable_autocast(x):  # CUDA autocast would copy x to fp32, although the kernel accumulates in fp32
            return BlockOutput(x, F.layer_norm(x, x.shape[-1:]) if settings.norms else x)

    def enter_block(depth: int, index: int, e: BlockOutput) -> None:
        hidden_states[index] = blocks_by_depth[depth][index].project_down(e)
        if settings.residual and depth == last_depth:
            skip_inputs[index] = e.normed

    def update_streams(block_input: Tensor, attention: Attention, block_output: Tensor) -> None:
        if (depth := next(depths)) == 0:
            embedded = normalize_tokens(block_input)
            for index in range(len(streams)):
                enter_block(0, index, embedded)
        blocks, source = blocks_by_depth[depth], normalize_tokens(block_output)
        for index, u in enumerate(apply_attention_batched(blocks, list(hidden_states.values()), attention)):
            if depth < last_depth:
                e = normalize_tokens(blocks[index].fuse_source(u, source))
                enter_block(depth + 1, index, e)
                source = e if settings.is_chained else source
            else:
                skip = mix_tokens(attention, skip_inputs[index]) if settings.residual else 0
                class_tokens.append((u.float() + skip)[:, 0])

    return torch.stack([backbone(pixels, block_hook=update_streams), *class_tokens], 1)
