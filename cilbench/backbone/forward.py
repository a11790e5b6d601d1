"""The forward pass of timm's ViT, reimplemented over its submodules with hooks for attachments.

With the base `Attachment`, the output equals timm's class token after the final LayerNorm. Under autocast the
matmuls run in low precision, while the residual stream and the LayerNorms stay in fp32.

Shapes: B images of size S, N tokens, D channels, H heads.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.backbone.architecture import ViT
from cilbench.runtime.device import disable_autocast, disable_tf32
from cilbench.runtime.onednn import PackedLinear


class Attention:
    """The per-head attention softmax(q kᵀ / √d). Calling it applies the attention to values [B, H, N, D / H].

    Args:
        q: Queries [B, H, N, D / H]. There may be fewer queries than keys.
        k: Keys [B, H, N, D / H].
        materialize: Whether to store `probabilities` on a CPU, because the attention will be applied more than once.
    """

    def __init__(self, q: Tensor, k: Tensor, *, materialize: bool = False) -> None:
        self.q, self.k, self.probabilities = q, k, None
        # With a few hundred tokens, the CPU's fused bf16 kernel is slower than two matmuls.
        # The GPU's fused kernel is faster even than reading stored probabilities.
        if q.is_cpu and (materialize or q.itemsize == 2):
            scores = (q * q.shape[-1] ** -0.5) @ k.contiguous().mT  # contiguous() avoids a slow transposed copy.
            self.probabilities = scores.softmax(-1, dtype=scores.dtype)  # The kernel accumulates in fp32 regardless.

    def __call__(self, v: Tensor) -> Tensor:
        if self.probabilities is None:
            return F.scaled_dot_product_attention(self.q, self.k, v)
        return self.probabilities @ v


BlockHook = Callable[[Tensor, Attention, Tensor], None]
"""Called after each block with its input tokens, its attention and its output tokens."""


class Attachment(nn.Module):
    """The base class of modules that modify the ViT's forward pass. Each hook defaults to the identity."""

    adjusts_layers: ClassVar[bool] = False
    """Must be True in subclasses that override `adjust`. It disables the fusion of fc1 and GELU."""

    readout = slice(0, 1)
    """The tokens that are averaged into the feature. The last block computes only these."""

    def tokens(self, block: int, x: Tensor) -> Tensor:
        """Return a block's input tokens. The token count may change.

        Args:
            block: The block index.
            x: The previous block's output [B, N, D], or the embeddings for block 0.
        """
        return x

    def adjust(self, site: str, x: Tensor) -> Tensor:
        """Return the replacement for a layer's output.

        Args:
            site: `patch`, `norm` or `<block>_<norm1|qkv|proj|norm2|fc1|fc2>`.
            x: The layer's output.
        """
        return x

    def keys_and_values(self, block: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values that a block attends to. The token count may change.

        Args:
            block: The block index.
            k: The block's keys [B, H, N, D / H].
            v: The block's values [B, H, N, D / H].
        """
        return k, v

    def beside_mlp(self, block: int, h: Tensor, mlp: Tensor) -> Tensor:
        """Return the term that a block adds to `h` instead of `mlp`.

        Args:
            block: The block index.
            h: The residual stream after attention, [B, N, D].
            mlp: The output of the block's MLP branch, [B, N, D].
        """
        return mlp


def forward_vit(vit: ViT, pixels: Tensor, attachment: Attachment, block_hook: BlockHook | None = None) -> Tensor:
    """Return the features [B, D] of a batch.

    Args:
        vit: A model that passes `check_vit_architecture`.
        pixels: Normalized images [B, 3, S, S].
        attachment: The hooks that modify the forward pass.
        block_hook: Called after each block.
    """
    with disable_tf32(pixels), disable_autocast(pixels):  # bf16 cannot represent an 8-bit pixel divided by 255.
        x = vit.norm_pre(vit._pos_embed(attachment.adjust("patch", vit.patch_embed(pixels))))
    for index, block in enumerate(vit.blocks):
        block_input = attachment.tokens(index, x)
        token_slice = attachment.readout if index == len(vit.blocks) - 1 else slice(None)
        x, attention = forward_block(block, index, block_input, attachment, token_slice, block_hook is not None)
        if block_hook:
            block_hook(block_input, attention, x)
    return attachment.adjust("norm", vit.norm(x)).mean(1)


def forward_block(
    block: Any, index: int, x: Tensor, attachment: Attachment, token_slice: slice, materialize: bool = False
) -> tuple[Tensor, Attention]:
    """Run one transformer block, and return its output tokens and its attention.

    Args:
        block: A timm `Block`.
        index: The block's index, for the attachment's hooks.
        x: Input tokens [B, N, D].
        attachment: The hooks that modify the block.
        token_slice: The tokens whose outputs are computed. All tokens serve as keys and values.
        materialize: Passed to `Attention`.
    """
    attention_output, attention = _run_attention(block, index, x, attachment, token_slice, materialize)
    h = x[:, token_slice] + block.ls1(attention_output)
    return h + attachment.beside_mlp(index, h, block.ls2(_run_mlp(block, index, h, attachment))), attention


def split_heads(x: Tensor, head_count: int) -> Tensor:
    """Reshape `x` from [B, N, D] to [B, H, N, D / H], where H is `head_count`."""
    return x.unflatten(-1, (head_count, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Reshape `x` from [B, H, N, D / H] to [B, N, D]."""
    return x.transpose(1, 2).flatten(2)


def _run_attention(
    block: Any, index: int, x: Tensor, attachment: Attachment, token_slice: slice, materialize: bool
) -> tuple[Tensor, Attention]:
    attn = block.attn
    qkv = attachment.adjust(f"{index}_qkv", attn.qkv(attachment.adjust(f"{index}_norm1", block.norm1(x))))
    q, k, v = (split_heads(projection, attn.num_heads) for projection in qkv.chunk(3, -1))
    q = attn.q_norm(q[:, :, token_slice])
    k, v = attachment.keys_and_values(index, attn.k_norm(k), v)
    attention = Attention(q, k, materialize=materialize)
    return attachment.adjust(f"{index}_proj", attn.proj(merge_heads(attention(v)))), attention


def _run_mlp(block: Any, index: int, h: Tensor, attachment: Attachment) -> Tensor:
    mlp = block.mlp
    x = attachment.adjust(f"{index}_norm2", block.norm2(h))
    is_exact_gelu = isinstance(mlp.act, nn.GELU) and mlp.act.approximate == "none"
    if isinstance(mlp.fc1, PackedLinear) and is_exact_gelu and not (x.requires_grad or attachment.adjusts_layers):
        hidden = mlp.fc1.forward_gelu(x)
    else:
        hidden = mlp.act(attachment.adjust(f"{index}_fc1", mlp.fc1(x)))
    return attachment.adjust(f"{index}_fc2", mlp.fc2(hidden))
