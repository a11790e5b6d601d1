"""Decoding of a stage's images, and the in-memory cache of their pixels."""

from collections.abc import Callable, Iterable
from itertools import islice
from threading import Lock

import numpy as np

from cilbench.data.transforms import CropSpec, Preprocess

SMALL_FILE_BYTES = 8192
PROBED_FILE_COUNT = 8


class ImageCache:
    """Decodes images into crops, and keeps the pixels of training images for later epochs. Thread-safe.

    Nothing is evicted: every epoch reads every image once, in random order, so eviction cannot raise the hit rate.

    Args:
        read_image: Returns the encoded bytes of the image at an index.
        preprocess: Defines the decoding and the crops.
        capacity_bytes: The limit on the cached pixels. Images that do not fit are decoded on every access.
    """

    def __init__(self, read_image: Callable[[int], bytes], preprocess: Preprocess, capacity_bytes: int) -> None:
        self._read_image, self._preprocess, self._capacity_bytes = read_image, preprocess, capacity_bytes
        self._pixels_by_index: dict[int, np.ndarray] = {}
        self._used_bytes = 0
        self._lock = Lock()

    def load_center_crop(self, index: int) -> CropSpec:
        """Return the evaluation crop of image `index`. It bypasses the cache, whose pixels may be downscaled."""
        return self._preprocess.get_center_crop(self._preprocess.decode_image(self._read_image(index)))

    def load_random_crop(self, index: int, seed: int) -> CropSpec:
        """Return a training crop of image `index`, whose box and flip depend only on `seed`."""
        if (pixels := self._pixels_by_index.get(index)) is None:
            pixels = self._preprocess.downscale_for_augmentation(self._preprocess.decode_image(self._read_image(index)))
            with self._lock:
                if index not in self._pixels_by_index and self._used_bytes + pixels.nbytes <= self._capacity_bytes:
                    self._pixels_by_index[index] = pixels
                    self._used_bytes += pixels.nbytes
        return self._preprocess.sample_random_crop(pixels, seed)

    def is_cheap_to_load(self, indices: Iterable[int], *, augmented: bool) -> bool:
        """Estimate from the first few file sizes whether loading some crops takes little decoding.

        Args:
            indices: The images to load.
            augmented: Whether the crops are random ones, for which cached images need no decoding.
        """
        indices_to_decode = (index for index in indices if not (augmented and index in self._pixels_by_index))
        probed_indices = islice(indices_to_decode, PROBED_FILE_COUNT)
        return all(len(self._read_image(index)) < SMALL_FILE_BYTES for index in probed_indices)

    def clear(self) -> None:
        """Free the cached pixels."""
        with self._lock:
            self._pixels_by_index.clear()
            self._used_bytes = 0
