"""The metadata of a backbone, which is available without loading its weights."""

from typing import Any

from pydantic import BaseModel

from cilbench.data.transforms import Preprocess


class ModelCard(BaseModel):
    """A backbone's metadata, stored as JSON in the cache directory. Unknown keys are ignored on loading.

    Attributes:
        name: The timm name with its pretrained tag, or a name derived from the weights file.
        fingerprint: The hash of the weights, `architecture` and `arguments`.
        architecture: The model name for `timm.create_model`.
        arguments: Keyword arguments for `timm.create_model`.
        width: The embedding dimension.
        hidden: The hidden width of each block's MLP.
        depth: The number of blocks.
        tokens: The sequence length, including class and register tokens.
        parameters: The parameter count, without the classifier.
        native: The preprocessing from the model's pretrained config.
    """

    name: str
    fingerprint: str
    architecture: str
    arguments: dict[str, Any]
    width: int
    hidden: int
    depth: int
    tokens: int
    parameters: int
    native: Preprocess

    @property
    def flops(self) -> float:
        """The FLOPs of one image's forward pass."""
        return self.depth * self.tokens * self.width * (8 * self.width + 4 * self.hidden + 4 * self.tokens)
