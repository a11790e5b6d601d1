"""The input of `Method.learn`: the training data and context of one stage."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cilbench.features.images import Images
from cilbench.filesystem import hash_json
from cilbench.runtime.device import Runtime

Batch = tuple[Tensor, Tensor]
"""Inputs [B, ...] and labels [B], on the device."""


def seed_rngs(*seed_parts: int | str) -> np.random.Generator:
    """Seed torch's global RNGs with the hash of `seed_parts`, and return a NumPy generator with the same seed."""
    seed = int(hash_json(seed_parts), 16)
    torch.manual_seed(seed)
    return np.random.default_rng(seed)


@dataclass
class Stage:
    """One stage of a run.

    Attributes:
        index: The zero-based stage index.
        classes: The new labels. Classes are numbered in order of arrival, so `classes.stop` have been seen in total.
        images: The N training images, which are accessible only during this stage.
        host_labels: Their labels [N], as a NumPy array.
        runtime: The device and precision.
        seed: The run's seed.
        checkpoint_directory: Holds epoch checkpoints until the stage is complete.
        recordable: The value of `Method.recordable`.
        measures: Metrics that the method sets, which are saved in the result file.
        trained_parameters: The number of parameters optimized in this stage. `train` adds each one once.
        resumed_seconds: The training time restored from epoch checkpoints.
    """

    index: int
    classes: range
    images: Images
    host_labels: np.ndarray
    runtime: Runtime
    seed: int
    checkpoint_directory: Path
    recordable: bool = False
    measures: dict[str, float] = field(default_factory=dict)
    trained_parameters: int = 0
    resumed_seconds: float = 0
    _checkpoint_paths: set[Path] = field(default_factory=set, init=False, repr=False)
    _counted_parameters: set[Tensor] = field(default_factory=set, init=False, repr=False)

    @cached_property
    def labels(self) -> Tensor:
        """The labels [N], on the device."""
        return self.runtime.to_device(torch.from_numpy(self.host_labels))

    def reseed(self, *seed_parts: int | str) -> np.random.Generator:
        """Seed torch from the run's seed, the stage index and `seed_parts`, and return a matching NumPy generator."""
        return seed_rngs(self.seed, self.index, *seed_parts)

    def reserve_checkpoint(self, name: str, path: Path | None = None) -> tuple[str, Path]:
        """Return the seed name and the checkpoint path of a `train` call.

        If an earlier call in this stage has the same path, both get the suffix "-2", "-3" and so on. A resumed
        stage repeats its calls in order, so each call finds its own checkpoint.

        Args:
            name: The requested name.
            path: The requested path. Defaults to `<name>.safetensors` in `checkpoint_directory`.
        """
        path = path or self.checkpoint_directory / f"{name}.safetensors"
        unique_name, unique_path, call_number = name, path, 1
        while unique_path in self._checkpoint_paths:
            call_number += 1
            unique_name, unique_path = f"{name}-{call_number}", path.with_stem(f"{path.stem}-{call_number}")
        self._checkpoint_paths.add(unique_path)
        return unique_name, unique_path

    def count_trained_parameters(self, parameters: Iterable[Tensor]) -> None:
        """Add the sizes of `parameters` to `trained_parameters`, except for those already counted in this stage."""
        new_parameters = set(parameters) - self._counted_parameters
        self._counted_parameters |= new_parameters
        self.trained_parameters += sum(parameter.numel() for parameter in new_parameters)

    def by_class(self, rows: Tensor) -> list[Tensor]:
        """Split `rows` [N, ...], with one row per image, into one tensor per new class, in label order."""
        sorted_indices = self.runtime.to_device(torch.from_numpy(np.argsort(self.host_labels, kind="stable")))
        return list(rows[sorted_indices].split(np.bincount(self.host_labels - self.classes.start).tolist()))

    def iter_batches(self, rng: np.random.Generator, batch_size: int) -> Iterator[Batch]:
        """Return an iterator over one epoch of shuffled, augmented images and their labels.

        Args:
            rng: Generates the permutation and each image's augmentation seed.
            batch_size: Images per batch. The last batch may be smaller.
        """
        permutation = rng.permutation(len(self.images))
        seeds = rng.integers(2**63, size=len(permutation))
        labels = self.runtime.to_device(torch.from_numpy(self.host_labels[permutation]))
        pixel_batches = self.images.iter_augmented_batches(permutation.tolist(), seeds.tolist(), batch_size)
        return zip(pixel_batches, labels.split(batch_size), strict=True)
