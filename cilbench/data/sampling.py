"""Pseudorandom subsets of images, derived from content hashes and so independent of file names and order."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

HOLDOUT_FRACTION = 0.2


def hash_to_uniform(keys: Iterable[str], salt: str) -> np.ndarray:
    """Map each image key to a value in [0, 1) that depends only on the key and the salt.

    Args:
        keys: The images' content hashes.
        salt: Identifies the sample, such as "validation". Different salts give independent values.
    """
    digests = (hashlib.blake2b(f"{salt} {key}".encode(), digest_size=4).digest() for key in keys)
    return np.fromiter((int.from_bytes(digest) / 2**32 for digest in digests), float)


def select_holdout(
    hash_values: np.ndarray, labels: np.ndarray, previous_partition: np.ndarray | None = None
) -> np.ndarray:
    """Return the boolean mask of the held-out images, [image_count].

    An image is held out if its hash value is below HOLDOUT_FRACTION, so other images do not affect it. The
    exception is a class that would have no training or no held-out image: the image nearest to the
    threshold is reassigned, together with its duplicates.

    Args:
        hash_values: The output of `hash_to_uniform`, [image_count].
        labels: Class labels, [image_count].
        previous_partition: The assignments to preserve, [image_count]: 1 for held out, 0 for training, -1 for a
            new image. Without it, a reassigned image could move back when its class grows.
    """
    is_new = np.full(len(hash_values), True) if previous_partition is None else previous_partition < 0
    is_held_out = np.where(is_new, hash_values < HOLDOUT_FRACTION, previous_partition == 1)
    for indices in _group_by_class(labels, hash_values):
        new_indices = indices[is_new[indices]]
        class_mask, min_index, max_index = is_held_out[indices], indices[0], indices[-1]
        if class_mask.all():
            reassigned_index = (new_indices if len(new_indices) else indices)[-1]
        elif len(new_indices) and not class_mask.any() and hash_values[min_index] < hash_values[max_index]:
            reassigned_index = new_indices[0]
        else:
            continue
        is_duplicate = hash_values[indices] == hash_values[reassigned_index]
        duplicate_indices = indices[is_duplicate]  # a separate statement: mypy takes minutes on nested indexing
        is_held_out[duplicate_indices] ^= True
    return is_held_out


def select_few_shot(hash_values: np.ndarray, labels: np.ndarray, shots: int) -> np.ndarray:
    """Return the sorted indices of the images with the lowest hash values in each class.

    Args:
        hash_values: The output of `hash_to_uniform`, [image_count].
        labels: Class labels, [image_count].
        shots: The maximum number of images per class.
    """
    return np.sort(np.concatenate([indices[:shots] for indices in _group_by_class(labels, hash_values)]))


def _group_by_class(labels: np.ndarray, hash_values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each class's image indices, sorted by hash value."""
    order = np.lexsort((hash_values, labels))
    yield from np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
