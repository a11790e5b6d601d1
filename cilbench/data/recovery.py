"""Checking whether the source of a prepared dataset still contains its images."""

import hashlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from cilbench.data.catalog import DatasetConfig, load_catalog
from cilbench.data.manifest import Manifest
from cilbench.data.sources import csv_index, open_source
from cilbench.data.sources.base import Source
from cilbench.data.store import ImageStore
from cilbench.errors import CilbenchError


def is_source_complete(manifest: Manifest, *, compare_contents: bool) -> bool:
    """Return whether `prepare` could restore every image of a dataset. A download always can.

    Args:
        manifest: The prepared dataset.
        compare_contents: Read and compare every image. Otherwise, only count the files of a directory or CSV index.
    """
    path = Path(manifest.origin)
    if not path.is_absolute():
        return True
    try:
        if compare_contents:
            store = ImageStore(manifest)
            return source_contains_images(store, range(len(store.labels)))
        if path.is_file() and path.suffix.lower() not in csv_index.SUFFIXES:
            return True  # Listing a compressed tar archive would decompress all of it.
        with _open_origin(manifest) as source:
            return source.sample_count >= manifest.train + manifest.test
    except CilbenchError, OSError:
        # A corrupt store cannot be compared, so its source is only counted.
        return compare_contents and is_source_complete(manifest, compare_contents=False)


def source_contains_images(store: ImageStore, rows: Iterable[int]) -> bool:
    """Return whether the path that a dataset was prepared from has a byte-identical copy of each image in `rows`.

    Args:
        store: The prepared dataset.
        rows: The indices of the images to look for.
    """
    try:
        with _open_origin(store.manifest) as source:
            source_digests = {hashlib.sha256(sample.data).digest() for sample in source.samples}
    except CilbenchError, OSError:
        return False
    return all(hashlib.sha256(store.read_image(row)).digest() in source_digests for row in rows)


def _open_origin(manifest: Manifest) -> AbstractContextManager[Source]:
    return open_source(Path(manifest.origin), load_catalog().get(manifest.name, DatasetConfig()).pickles)
