"""DRL (Zhan et al., "Discriminative Representation Learning for Class Incremental Learning", 2025).

Each stage trains a side stream parallel to the frozen ViT with the Margin-CE loss, then freezes it.
Classes are scored by prototypes in the ViT's feature and in every stream's.

The defaults add norms and skip connections that the paper does not show, and score with EASE's rule on
standardized features instead of Eq. 4. docs/drl.md gives the evidence, and the settings for the literal reading.
"""

from cilbench.methods.drl.method import DRL

__all__ = ["DRL"]
