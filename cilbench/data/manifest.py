"""The metadata of a prepared dataset, readable without opening its images."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from cilbench.errors import check_format_version
from cilbench.filesystem import get_cache_directory
from cilbench.progress import log_message
from cilbench.results.schema import Partition

FORMAT = 1
# The names of the files that cilbench creates in a dataset directory.
DATASET_FILE_PATTERN = r"manifest\.json|[0-9a-f]{32}\.(images|parquet)|\.[0-9a-f]{32}\.partial"


class Manifest(BaseModel):
    """The contents of a dataset's `manifest.json`."""

    format: Literal[1] = 1
    name: str
    fingerprint: str  # hash of the pixels, labels, class names, partition and `shuffle`
    files: str  # stem of the .images and .parquet files
    classes: list[str]  # class names, indexed by label
    train: int  # image count
    test: int  # image count
    partition: Partition
    drawn: bool  # true if the source had no test set, so cilbench sampled one
    origin: str  # the source path, or the MD5 of the download
    split: str  # default for runs
    preprocess: str  # default for runs
    shuffle: bool  # whether the seed permutes the class order

    def __str__(self) -> str:
        counts = f"{len(self.classes)} classes, {self.train:,} training and {self.test:,} test images"
        return f"{self.name}: {counts} ({self.partition})"


def get_dataset_directory(name: str) -> Path:
    """Return the directory in which a dataset is stored, whether or not it exists.

    Args:
        name: The normalized dataset name.
    """
    return get_cache_directory() / "datasets" / name


def load_manifest(name: str) -> Manifest | None:
    """Load a dataset's manifest. Return None if it is missing or corrupt; raise CilbenchError for a newer format.

    Args:
        name: The normalized dataset name.
    """
    path = get_dataset_directory(name) / "manifest.json"
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        check_format_version(path, path.read_bytes(), FORMAT)
        log_message(f"{path} is corrupt, so {name} is treated as not prepared")
        return None


def load_all_manifests() -> dict[str, Manifest]:
    """Return the manifests of all prepared datasets, sorted by name."""
    names = sorted(path.parent.name for path in (get_cache_directory() / "datasets").glob("*/manifest.json"))
    return {name: manifest for name in names if (manifest := load_manifest(name))}
