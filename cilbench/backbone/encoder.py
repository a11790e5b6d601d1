"""The interface between a network and the feature cache, independent of the architecture."""

from typing import Protocol

from torch import Tensor


class Encoder(Protocol):
    """A network of any architecture that maps pixels [B, 3, S, S] to features [B, D]."""

    @property
    def fingerprint(self) -> str:
        """The cache key. Encoders with equal fingerprints must return equal features."""

    def __call__(self, pixels: Tensor, /) -> Tensor: ...
