"""Readers for labeled images in each supported source format. No reader writes to disk."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from cilbench.data.sources import cifar, csv_index, image_folder, parquet
from cilbench.data.sources.base import Source
from cilbench.data.sources.containers import open_container
from cilbench.errors import CilbenchError


@contextmanager
def open_source(path: Path, pickle_checksums: Mapping[str, str]) -> Iterator[Source]:
    """Detect a source's format and yield its samples, which are readable until the block exits.

    Args:
        path: A directory, a zip or tar archive, a CSV file or a Parquet file.
        pickle_checksums: The MD5 of each CIFAR batch, by file name. It is empty for other datasets.
    """
    if not path.exists():
        raise CilbenchError(f"There is no file or directory {path}.")
    if path.is_file() and path.suffix.lower() in csv_index.SUFFIXES:
        yield csv_index.read_source(path)
    elif path.is_file() and path.suffix.lower() == ".parquet":
        yield parquet.read_source(path.parent, [path.name], infer_subsets=False)
    else:
        with open_container(path) as container:
            parquet_names = image_folder.list_files_with_suffix(container, "parquet")
            if batch_members := cifar.find_batches(container, pickle_checksums):
                yield cifar.read_source(container, batch_members, pickle_checksums)
            elif path.is_dir() and (
                shard_names := [name for name in parquet_names if parquet.has_image_column(path / name)]
            ):
                yield parquet.read_source(path, shard_names, infer_subsets=True)
            else:
                yield image_folder.read_source(container)
