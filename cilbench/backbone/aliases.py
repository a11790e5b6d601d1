"""Aliases of the common backbones. This module does not import torch."""

# Each name includes its pretrained tag, because timm's default tags change between releases.
BACKBONE_ALIASES = {
    "in21k": "vit_base_patch16_224.augreg_in21k",
    "in1k": "vit_base_patch16_224.augreg_in21k_ft_in1k",
    "small": "vit_small_patch16_224.augreg_in21k",
    "tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
DEFAULT_BACKBONE = "in21k"
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".npz")


def get_alias(name: str) -> str:
    """Return the alias of the timm model `name`, or `name` itself if it has none."""
    return next((alias for alias, timm_name in BACKBONE_ALIASES.items() if timm_name == name), name)
