"""Inspection of timm's ViT modules: which variants the forward pass supports, and their dimensions."""

from typing import Any

from torch import nn
lazy from timm.layers import Mlp
lazy from timm.models.vision_transformer import Attention, Block, VisionTransformer

from cilbench.backbone.aliases import BACKBONE_ALIASES
from cilbench.errors import CilbenchError

ViT = Any  # timm's VisionTransformer. Annotations avoid the class itself, because importing timm takes seconds.


def check_vit_architecture(name: str, model: ViT) -> None:
    """Raise CilbenchError unless `forward_vit` computes the same function as a timm model.

    Args:
        name: The model's name or path, for the error message.
        model: Any timm model. It may be on the meta device.
    """
    if not (
        type(model) is VisionTransformer
        and model.global_pool == "token"
        and isinstance(model.fc_norm, nn.Identity)
        and all(map(_is_standard_block, model.blocks))
    ):
        raise CilbenchError(
            f"{name} is not a plain ViT with a class token.\n"
            f"Use {', '.join(BACKBONE_ALIASES)}, or a DeiT, DINO or CLIP ViT."
        )


def get_vit_dimensions(vit: ViT) -> dict[str, int]:
    """Return the `ModelCard` fields that are specific to the architecture of `vit`."""
    return {
        "width": vit.embed_dim,
        "hidden": vit.blocks[0].mlp.fc1.out_features,
        "depth": len(vit.blocks),
        "tokens": vit.patch_embed.num_patches + vit.num_prefix_tokens,
    }


def _is_standard_block(block: Any) -> bool:
    if not (type(block) is Block and type(block.attn) is Attention and type(block.mlp) is Mlp):
        return False
    optional_layers = block.mlp.norm, block.attn.norm, getattr(block.attn, "gate", None)
    return all(layer is None or isinstance(layer, nn.Identity) for layer in optional_layers)
