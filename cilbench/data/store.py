"""Read access to prepared datasets.

A dataset is a directory with three files: the concatenated original image files, a Parquet index into
them, and `manifest.json`, which names the other two. An update is committed by atomically replacing
the manifest, so a reader sees either the old version or the new one.
"""

import mmap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cilbench.data.manifest import Manifest, get_dataset_directory, load_manifest
from cilbench.errors import CilbenchError, reraise_resource_error

INDEX_SCHEMA = pa.schema(
    {
        "image": pa.string(),  # pixel hash with ignore_metadata=False; the primary sort key
        "literal": pa.string(),  # pixel hash with ignore_metadata=True, as in `paper` preprocessing
        "name": pa.string(),
        "label": pa.int32(),  # index into Manifest.classes
        "test": pa.int8(),
        "offset": pa.int64(),  # byte range in the .images file
        "length": pa.int64(),
    }
)


class ImageStore:
    """A memory-mapped dataset. `labels` and `is_test` are arrays with one element per image.

    Args:
        manifest: The manifest of the dataset to open. If a concurrent `prepare` has replaced that version, the
            current one is opened, so callers must use the `manifest` attribute afterward.
    """

    def __init__(self, manifest: Manifest) -> None:
        while True:
            try:
                self._open_version(manifest)
                return
            except CilbenchError:
                if (current_manifest := load_manifest(manifest.name)) is None:
                    raise CilbenchError(
                        f"Dataset {manifest.name} was deleted.\nRun: cilbench prepare {manifest.name}"
                    ) from None
                if current_manifest.files == manifest.files:
                    raise
                manifest = current_manifest

    def _open_version(self, manifest: Manifest) -> None:
        self.manifest = manifest
        stem = get_dataset_directory(manifest.name) / manifest.files
        try:
            with pq.ParquetFile(stem.with_suffix(".parquet"), page_checksum_verification=True) as index_file:
                self._index = index_file.read()
            with stem.with_suffix(".images").open("rb") as images_file:
                # The mapping stays valid if a concurrent `prepare` deletes the file during a run.
                self._bytes = mmap.mmap(images_file.fileno(), 0, access=mmap.ACCESS_READ)
            self.labels, self._offsets, self._lengths = map(self._read_column, ("label", "offset", "length"))
            if (expected_bytes := (self._offsets + self._lengths).max()) > len(self._bytes):
                raise ValueError(f"expected {expected_bytes:,} bytes of images, got {len(self._bytes):,}")
        except (pa.ArrowException, OSError, ValueError) as error:
            reraise_resource_error(error)
            raise CilbenchError(
                f"The stored copy of {manifest.name} is corrupt ({error}).\n"
                f"Prepare it again: cilbench prepare {manifest.name} --force"
            ) from error
        self.is_test = self._read_column("test").astype(bool)

    def get_keys(self, *, ignore_metadata: bool = False) -> list[str]:
        """Return the pixel hash of every image, in row order.

        Args:
            ignore_metadata: The decoding mode that the hashes refer to; see `decode_image`.
        """
        return self._index["literal" if ignore_metadata else "image"].to_pylist()

    def read_image(self, index: int) -> bytes:
        """Return the contents of an image's original file.

        Args:
            index: The image's row in the dataset.
        """
        return self._bytes[self._offsets[index] : self._offsets[index] + self._lengths[index]]

    def _read_column(self, name: str) -> np.ndarray:
        return np.from_dlpack(self._index[name].combine_chunks())  # `to_numpy` would import pandas
