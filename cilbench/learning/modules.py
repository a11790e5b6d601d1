"""A typed `nn.ModuleList` for per-stage modules."""

from collections.abc import Iterator
from typing import cast

from torch import nn


class Modules[M: nn.Module](nn.ModuleList):
    """A list with one module per stage. Checkpoints save each in its own file, so a frozen one is written once."""

    def __iter__(self) -> Iterator[M]:
        return cast(Iterator[M], super().__iter__())

    @property
    def newest(self) -> M:
        """The last module in the list."""
        return cast(M, self[-1])
