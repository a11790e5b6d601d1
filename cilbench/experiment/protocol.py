"""The class-incremental protocol: the training and test images of each stage."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from cilbench.data.manifest import Manifest
from cilbench.data.sampling import hash_to_uniform, select_few_shot, select_holdout
from cilbench.data.splits import Split, generate_class_order
from cilbench.data.store import ImageStore
from cilbench.errors import CilbenchError
from cilbench.features.images import Images
from cilbench.features.pipeline import ImagePipeline
from cilbench.methods.base import StageSize
from cilbench.results.schema import RunSpec


@dataclass(frozen=True, eq=False)
class StagePartition:
    """The assignment of a dataset's images to stages.

    Indices are rows of the `ImageStore`, in ascending order. The store is sorted by content hash, so the order
    of the images reveals neither their class nor their stage.
    """

    class_order: list[int]  # the dataset's labels, in training order
    class_ranges: list[range]  # per stage, a range of indices into `class_order`
    labels: np.ndarray  # per row, the index of its class in `class_order`
    train_indices: np.ndarray
    test_indices: np.ndarray

    @classmethod
    def from_spec(cls, spec: RunSpec, store: ImageStore, split: Split | None = None) -> Self:
        """Compute the partition of a run.

        Args:
            spec: Provides `split`, `seed`, `shots`, `stages` and `validation`.
            store: The dataset.
            split: `spec.split`, if the caller has already parsed it.
        """
        class_count = len(store.manifest.classes)
        class_order = generate_class_order(class_count, spec.seed, shuffle=store.manifest.shuffle)
        class_ranges = (split or Split.parse(spec.split)).get_class_ranges(class_count)[: spec.stages]
        labels = np.argsort(class_order)[store.labels]
        train_indices, test_indices = np.flatnonzero(~store.is_test), np.flatnonzero(store.is_test)
        if spec.validation:
            is_held_out = select_holdout(_hash_images(store, train_indices, "validation"), labels[train_indices])
            train_indices, test_indices = train_indices[~is_held_out], train_indices[is_held_out]
        if spec.shots:
            hash_values = _hash_images(store, train_indices, f"shots {spec.seed}")
            train_indices = train_indices[select_few_shot(hash_values, labels[train_indices], spec.shots)]
        partition = cls(class_order, class_ranges, labels, train_indices, test_indices)
        if not len(partition.get_test_indices(class_ranges[0])):
            subset = "validation" if spec.validation else "test"
            raise CilbenchError(
                f"With seed {spec.seed}, the first stage of {spec.dataset} {spec.split} has no {subset} images.\n"
                "Use a larger first stage, or add images to the smallest classes."
            )
        return partition

    def get_train_indices(self, classes: range) -> np.ndarray:
        """Return the training rows whose label is in `classes`."""
        labels = self.labels[self.train_indices]
        return self.train_indices[(classes.start <= labels) & (labels < classes.stop)]

    def get_test_indices(self, classes: range) -> np.ndarray:
        """Return the test rows whose label is below `classes.stop`, which includes all earlier stages."""
        return self.test_indices[self.labels[self.test_indices] < classes.stop]

    @property
    def all_indices(self) -> np.ndarray:
        """The training and test rows of all stages."""
        classes = range(self.class_ranges[-1].stop)
        return np.concatenate([self.get_train_indices(classes), self.get_test_indices(classes)])

    @cached_property
    def stage_sizes(self) -> tuple[StageSize, ...]:
        return tuple(
            StageSize(classes, len(self.get_train_indices(classes)), len(self.get_test_indices(classes)))
            for classes in self.class_ranges
        )


class PartitionCache:
    """Shares image stores and partitions among runs that differ only in method, settings or backbone."""

    def __init__(self) -> None:
        self._stores: dict[str, ImageStore] = {}
        self._partitions: dict[tuple[object, ...], StagePartition] = {}

    def get_store(self, manifest: Manifest) -> ImageStore:
        """Return the store of `manifest`, opening it on first use."""
        if manifest.files not in self._stores:
            self._stores[manifest.files] = ImageStore(manifest)
        return self._stores[manifest.files]

    def get_partition(self, spec: RunSpec, store: ImageStore, split: Split) -> StagePartition:
        """Return `StagePartition.from_spec(spec, store, split)`, computing it on first use."""
        key = store.manifest.files, split, spec.seed, spec.shots, spec.stages, spec.validation
        if key not in self._partitions:
            self._partitions[key] = StagePartition.from_spec(spec, store, split)
        return self._partitions[key]


class ImageProvider:
    """Exposes rows of an `ImageStore` as `Images` that are valid only inside a `with` block."""

    def __init__(self, store: ImageStore, pipeline: ImagePipeline) -> None:
        self._store, self._pipeline = store, pipeline
        self._keys = store.get_keys(ignore_metadata=pipeline.preprocess.ignores_metadata)

    @contextmanager
    def open_images(self, indices: np.ndarray) -> Iterator[Images]:
        """Yield the images in the rows `indices`, and close them on exit."""
        keys = [self._keys[index] for index in indices.tolist()]
        name = self._store.manifest.name
        images = Images(keys, lambda index: self._store.read_image(indices[index]), self._pipeline, dataset_name=name)
        with closing(images):
            yield images


def _hash_images(store: ImageStore, indices: np.ndarray, salt: str) -> np.ndarray:
    keys = store.get_keys()
    return hash_to_uniform((keys[index] for index in indices), salt)
