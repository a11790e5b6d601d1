"""Streaming a source into the image store: decode and hash each image, copy its bytes, and build the index."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from cilbench.data.decode import DECODE_ERRORS, MAX_PIXELS, hash_image
from cilbench.data.sampling import HOLDOUT_FRACTION, hash_to_uniform, select_holdout
from cilbench.data.sources.base import MAX_TOTAL_BYTES, Sample, Source
from cilbench.data.store import INDEX_SCHEMA, ImageStore
from cilbench.errors import CilbenchError, format_truncated_list
from cilbench.parallel import get_cpu_count, prefetch_map
from cilbench.progress import format_count, log_message, track_progress

PARTITION_SEED = 1993
SORT_KEYS = [(key, "ascending") for key in ("image", "label", "test", "literal")]
# Hashing batches are large enough to amortize the thread pool's overhead, and small enough to bound memory.
MAX_BATCH_IMAGES, MAX_BATCH_BYTES = 512, 4 << 20


@dataclass
class IngestedIndex:
    """A sorted table with INDEX_SCHEMA, and the class names that its labels refer to."""

    index: pa.Table
    classes: list[str]

    @property
    def test_count(self) -> int:
        return int(self.index["test"].to_numpy().sum())

    @property
    def train_count(self) -> int:
        return len(self.index) - self.test_count

    @property
    def fingerprint(self) -> str:
        """A hash of the pixels, labels and partition. File names, formats and order do not affect it."""
        hasher = hashlib.sha256()
        for batch in self.index.select(["image", "literal", "label", "test"]).to_batches(4096):
            rows = zip(*batch.to_pydict().values(), strict=True)
            text = "".join(f"{key} {raw_key} {label} {is_test}\n" for key, raw_key, label, is_test in rows)
            hasher.update(text.encode())
        return hasher.hexdigest()


def check_disk_space(source: Source, directory: Path) -> None:
    """Raise CilbenchError if a source exceeds MAX_TOTAL_BYTES or the free disk space.

    Args:
        source: The images to copy.
        directory: An existing directory on the destination file system.
    """
    if source.size_bytes > MAX_TOTAL_BYTES:
        raise CilbenchError(
            f"The images total {source.size_bytes / 1e12:.1f} TB; the limit is {MAX_TOTAL_BYTES / 1e12:.0f} TB."
        )
    if source.size_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise CilbenchError(
            f"The images need {source.size_bytes / 1e6:,.0f} MB, "
            f"but the file system of {directory} has {free_bytes / 1e6:,.0f} MB free.\n"
            "Free disk space, or set CILBENCH_HOME to another disk."
        )


def ingest_source(source: Source, images_file: BinaryIO, previous_store: ImageStore | None) -> IngestedIndex:
    """Copy a source's images, validate its classes, and return its index.

    Args:
        source: The labeled images. If it has no test set, one is sampled.
        images_file: Receives the concatenated image files.
        previous_store: The dataset's previous version. When the test set is sampled, its images keep their subset.
    """
    index = copy_images(source, images_file)
    classes = sorted(index["label"].unique().to_pylist())  # lexicographic, as in the published protocol
    labels = pc.index_in(index["label"], pa.array(classes))
    index = index.set_column(INDEX_SCHEMA.names.index("label"), "label", labels)
    if not source.has_test:
        is_test = _sample_test_set(index["image"], labels.to_numpy(), previous_store)
        index = index.set_column(INDEX_SCHEMA.names.index("test"), "test", pa.array(is_test.astype(np.int8)))
    _check_classes(classes, labels.to_numpy(), index["test"].to_numpy().astype(bool))
    _log_summary(index, classes, is_test_sampled=not source.has_test)
    return IngestedIndex(index.sort_by(SORT_KEYS), classes)


def copy_images(source: Source, images_file: BinaryIO) -> pa.Table:
    """Copy a source's images and return their unsorted index, with class names in the "label" column.

    Args:
        source: The labeled images.
        images_file: Receives the concatenated image files.
    """
    schema = INDEX_SCHEMA.set(INDEX_SCHEMA.names.index("label"), pa.field("label", pa.string()))
    if skipped_files := source.skipped_files:
        log_message(f"Skipped {format_count(len(skipped_files), 'file')}: {format_truncated_list(skipped_files)}")
    record_batches = []
    for batch in hash_samples(source.samples, source.sample_count):
        rows = []
        for sample, keys in batch:
            rows.append((*keys, sample.name, sample.label, int(sample.is_test), images_file.tell(), len(sample.data)))
            images_file.write(sample.data)
        if rows:
            record_batches.append(pa.record_batch(list(map(list, zip(*rows, strict=True))), schema=schema))
    if not record_batches:
        raise CilbenchError("The source contains no images.")
    return pa.Table.from_batches(record_batches)


def hash_samples(samples: Iterable[Sample], sample_count: int) -> Iterator[list[tuple[Sample, tuple[str, str]]]]:
    """Hash images in a thread pool, and yield batches of (sample, keys from `hash_image`) in input order.

    Images that cannot be decoded are reported together in a CilbenchError after the last batch.

    Args:
        samples: The images to hash.
        sample_count: The total for the progress bar.
    """
    failures = []
    with track_progress("Reading", sample_count) as advance:
        for batch in prefetch_map(_hash_batch, _batch_samples(samples), get_cpu_count()):
            failures += [f"{sample.name} ({message})" for sample, message in batch if isinstance(message, str)]
            yield [(sample, keys) for sample, keys in batch if not isinstance(keys, str)]
            advance(len(batch))
    if failures:
        raise CilbenchError(f"Cannot read {format_truncated_list(failures)}.\nRepair or remove them, and try again.")


def _batch_samples(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    batch, batch_bytes = [], 0
    for sample in samples:
        batch.append(sample)
        batch_bytes += len(sample.data)
        if len(batch) == MAX_BATCH_IMAGES or batch_bytes >= MAX_BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    yield batch


def _hash_batch(batch: list[Sample]) -> list[tuple[Sample, tuple[str, str] | str]]:
    return [(sample, _try_hash_image(sample.data)) for sample in batch]


def _try_hash_image(data: bytes) -> tuple[str, str] | str:
    """Return the image's keys, or an error message."""
    try:
        return hash_image(data)
    except Image.DecompressionBombError:
        return f"exceeds the limit of {MAX_PIXELS // 10**6} megapixels"
    except Image.UnidentifiedImageError:
        return "corrupt, or in an unsupported format"
    except DECODE_ERRORS as error:
        return str(error)


def _sample_test_set(keys: pa.ChunkedArray, labels: np.ndarray, previous_store: ImageStore | None) -> np.ndarray:
    hash_values = hash_to_uniform((key for chunk in keys.chunks for key in chunk.to_pylist()), f"test {PARTITION_SEED}")
    if previous_store is None:
        return select_holdout(hash_values, labels)
    previous_indices = pc.index_in(keys, pa.array(previous_store.get_keys())).fill_null(-1).to_numpy()
    previous_partition = np.where(previous_indices < 0, -1, previous_store.is_test[previous_indices])
    return select_holdout(hash_values, labels, previous_partition)


def normalize_class_name(name: str) -> str:
    """Return the key under which two class names are duplicates: "Wren" equals "wren", and "3.0" equals "3".

    Args:
        name: A class name. Single characters stay case-sensitive, since "a" and "A" can be different classes.
    """
    return re.sub(r"^(\d+)\.0$", r"\1", name.casefold()) if len(name) > 1 else name


def check_duplicate_classes(classes: list[str]) -> None:
    """Raise CilbenchError if two class names are equal after `normalize_class_name`.

    Args:
        classes: The class names.
    """
    name_by_key: dict[str, str] = {}
    for name in classes:
        if (duplicate := name_by_key.setdefault(normalize_class_name(name), name)) != name:
            raise CilbenchError(
                f"The classes '{duplicate}' and '{name}' differ only in case or number format.\n"
                "Merge them, or rename one."
            )


def _check_classes(classes: list[str], labels: np.ndarray, is_test: np.ndarray) -> None:
    check_duplicate_classes(classes)
    if test_only_labels := np.setdiff1d(labels[is_test], labels[~is_test]).tolist():
        names = format_truncated_list(classes[label] for label in test_only_labels)
        raise CilbenchError(
            f"These classes have test images but no training images: {names}.\n"
            "Add training images, or remove the classes."
        )
    if len(classes) < 2:
        raise CilbenchError(
            f"The source has only one class, '{classes[0]}'.\nPass the parent of all class directories, or a CSV."
        )
    if not is_test.any():
        raise CilbenchError("The test set is empty, because every class has only one image.")


def _log_summary(index: pa.Table, classes: list[str], *, is_test_sampled: bool) -> None:
    """Log the classes, and warn about classes without test images, train/test leakage and conflicting labels."""
    log_message(f"Classes: {format_truncated_list(classes, 8)}")
    if is_test_sampled:
        log_message(f"The source has no test set, so about {HOLDOUT_FRACTION:.0%} of the images were held out")
    labels, is_test = index["label"].to_numpy(), index["test"].to_numpy().astype(bool)
    if train_only_labels := np.setdiff1d(labels, labels[is_test]).tolist():
        names = format_truncated_list(classes[label] for label in train_only_labels)
        log_message(f"Classes with no test images: {names}", "yellow")
    image_ids = pc.rank(index["image"], tiebreaker="dense").to_numpy()  # duplicates share an id, starting at 1
    for description, values in {"in both the training and test sets": is_test, "in several classes": labels}.items():
        value_by_image = np.zeros(len(image_ids) + 1, values.dtype)
        value_by_image[image_ids] = values  # keeps the value of one duplicate
        if len(conflicts := np.flatnonzero(values != value_by_image[image_ids])):
            count_text = format_count(len(np.unique(image_ids[conflicts])), "image")
            log_message(f"The source has {count_text} {description}, such as {index['name'][conflicts[0]]}", "yellow")
