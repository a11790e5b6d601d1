"""DRL's settings: the paper's values, its ablations, and the choices that it leaves unspecified."""

from typing import Annotated, Literal

from cilbench.learning.losses import LossSettings
from cilbench.learning.settings import Count, Legacy, Positive, Schedule, Weight


class DRLSettings(Schedule, LossSettings):
    loss: Literal["ce", "margin-ce", "ce+bce"] = "margin-ce"
    distillation: Weight = 0.5
    """Weight α of the cosine distance to the ViT's feature."""
    scale: Positive = 20
    """Initial value of the learned scale s of the training logits."""
    imprint: Annotated[bool, Legacy(False)] = True
    """Initialize the training head's class weights with the centered class means."""

    width: Count = 48
    """Width r of the bottlenecks."""
    hidden_ratio: Positive = 1
    """Width between the last block's two linear layers, as a multiple of the ViT's width."""
    fusion: Literal["gate", "sum", "source-gate", "none"] = "gate"
    """How a block combines its output u with the source s: (1 − M) u + M s, u + s, u + M s, or u."""
    attention: Literal["reused", "self", "learned"] = "reused"
    """The ViT's attention map, self-attention without parameters, or learned Q, K and V."""
    source: Literal["previous", "vit"] = "vit"
    """Input of a stream's gates: the previous stage's stream, or the ViT."""
    residual: Annotated[bool, Legacy(False)] = True
    """In the last block, add the ViT's feature and skip connections around the adapter and the linear layers."""
    norms: bool = True
    """LayerNorms before the bottlenecks and around the last two layers; the paper shows none."""
    batch_norm: bool = True
    """With `norms`, a BatchNorm instead of the LayerNorm before the last two layers."""

    scoring: Literal["reweighted", "concatenated"] = "reweighted"
    """EASE's weighted sum of cosines, or one cosine over all subspaces (Eq. 4)."""
    standardize: Annotated[bool, Legacy(False)] = True
    """Before scoring, divide each channel by its root mean square over the training images."""
    other_weight: Weight = 0.1
    """In reweighted scores, the total weight of the other stages' subspaces."""
    frozen_weight: Weight = 1
    """In reweighted scores, the weight of the ViT's feature."""

    @property
    def is_chained(self) -> bool:
        """Whether a stream depends on the previous streams, which must then run in each of its training steps."""
        return self.source == "previous" and self.fusion != "none"
