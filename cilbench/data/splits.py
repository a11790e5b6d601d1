"""The class order, and its division into stages."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

lazy import numpy as np

from cilbench.errors import CilbenchError


def generate_class_order(class_count: int, seed: int, *, shuffle: bool) -> list[int]:
    """Return the dataset's labels in training order.

    Args:
        class_count: The number of classes.
        seed: Seeds NumPy's legacy `RandomState`, whose permutation all published results use.
        shuffle: If false, the labels are in ascending order for every seed.
    """
    return np.random.RandomState(seed).permutation(class_count).tolist() if shuffle else list(range(class_count))


@dataclass(frozen=True)
class Split:
    """The split `BmIncn`: m classes in the first stage (n if m is 0), then n classes per stage."""

    initial_count: int
    increment: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a split, raising CilbenchError if it is invalid.

        Args:
            text: A string such as "B0Inc20" or "b50-inc10". Case and separators are ignored.
        """
        match = re.fullmatch(r"b-?(\d{1,9})[\s_,-]*inc-?(\d{1,9})", text.strip(), re.IGNORECASE)
        if not match or int(match[2]) == 0:
            raise CilbenchError(
                f"Invalid split '{text}'.\n"
                "Use B0Inc20 for 20 classes per stage, or B50Inc10 for 50 classes and then 10 per stage."
            )
        return cls(int(match[1]) or int(match[2]), int(match[2]))

    @classmethod
    def from_class_count(cls, class_count: int) -> Self:
        """Create the default split: at most ten stages, with an increment of at least two classes.

        Args:
            class_count: The number of classes in the dataset.
        """
        increment = min(class_count, max(2, -(-class_count // 10)))
        return cls(increment, increment)

    def __str__(self) -> str:
        return f"B{0 if self.initial_count == self.increment else self.initial_count}Inc{self.increment}"

    def is_valid_for(self, class_count: int) -> bool:
        """Return whether a dataset has enough classes for the first stage.

        Args:
            class_count: The number of classes in the dataset.
        """
        return self.initial_count <= class_count

    def get_class_ranges(self, class_count: int) -> list[range]:
        """Return each stage's range of indices into the class order. The last stage may be smaller.

        Args:
            class_count: The number of classes in the dataset.
        """
        boundaries = [0, *range(self.initial_count, class_count, self.increment), class_count]
        return [range(start, stop) for start, stop in pairwise(boundaries)]
