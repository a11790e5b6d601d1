"""The frozen ViT as an `Encoder`, with or without an attachment."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cilbench.backbone.architecture import ViT
from cilbench.backbone.attachments import AllWeights
from cilbench.backbone.card import ModelCard
from cilbench.backbone.encoder import Encoder
from cilbench.backbone.fingerprint import describe_attachment
from cilbench.backbone.forward import Attachment, BlockHook, forward_vit
from cilbench.backbone.weights import load_vit
from cilbench.filesystem import hash_json
from cilbench.runtime.device import Runtime
from cilbench.runtime.onednn import freeze_model
from cilbench.runtime.serialization import hash_tensors


class Backbone:
    """The frozen, pre-trained ViT. It is an `Encoder`, and loads its weights on first use.

    Args:
        card: The model card from `resolve_backbone`.
        runtime: The device and precision.
    """

    def __init__(self, card: ModelCard, runtime: Runtime) -> None:
        self.card, self.runtime = card, runtime
        self.width = card.width
        self.fingerprint = card.fingerprint

    @cached_property
    def vit(self) -> ViT:
        vit = load_vit(self.card)
        freeze_model(vit, self.runtime)
        return vit

    def __call__(
        self, pixels: Tensor, attached: Attachment | None = None, block_hook: BlockHook | None = None
    ) -> Tensor:
        """Return the features [B, D] of a batch.

        Args:
            pixels: Normalized images [B, 3, S, S] on the device.
            attached: An attachment that modifies the forward pass.
            block_hook: Called after each block.
        """
        vit = attached.vit if isinstance(attached, AllWeights) else self.vit
        return forward_vit(vit, pixels, Attachment() if attached is None else attached, block_hook)

    def with_attachment(self, attached: Attachment) -> Encoder:
        """Return an encoder that applies `attached`, in eval mode unless gradients are enabled.

        Its fingerprint covers the attachment's current weights, buffers, attributes and source code.
        """
        return _AdaptedEncoder(self, attached)


@dataclass(frozen=True)
class _AdaptedEncoder:
    backbone: Backbone
    attachment: Attachment

    @property
    def fingerprint(self) -> str:
        return hash_json(
            self.backbone.fingerprint, describe_attachment(self.attachment), hash_tensors(self.attachment.state_dict())
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        # The fingerprint excludes the training mode, so dropout must not affect the features that are cached.
        training_modules = [] if torch.is_grad_enabled() else [m for m in self.attachment.modules() if m.training]
        for module in training_modules:
            module.training = False
        try:
            return self.backbone(pixels, self.attachment)
        finally:
            for module in training_modules:
                module.training = True
