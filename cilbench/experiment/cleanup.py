"""Listing and deleting the contents of the cache directory.

The cache directory may also contain a user's files, so only files that match cilbench's naming patterns are
counted or deleted. Results and exported models never match.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cilbench.data.manifest import DATASET_FILE_PATTERN, get_dataset_directory, load_all_manifests
from cilbench.errors import make_unknown_name_error
from cilbench.filesystem import PARTIAL_RECORD_DIRECTORY, get_cache_directory, is_locked
from cilbench.progress import log_message
lazy from cilbench.data.recovery import is_source_complete

_HEX_16 = r"[0-9a-f]{16}"
_HEX_32 = r"[0-9a-f]{32}"
_PARTIAL_FILE = rf"\.{_HEX_32}\.partial"

# Subdirectory name -> (the pattern of its relative file paths, the consequence of deleting them).
CACHES = {
    "features": (rf"{_HEX_16}/({_HEX_32}\.parquet|{_PARTIAL_FILE})", "recomputed on demand"),
    "checkpoints": (
        rf".+-[0-9a-f]{{10}}/(progress\.json|{_HEX_16}\.safetensors|stage-\d+/.+|{_PARTIAL_FILE})",
        "unfinished runs restart, and finished runs cannot be exported",
    ),
    "tuned": (rf"{_HEX_16}\.safetensors|{_PARTIAL_FILE}", "retrained on demand"),
    "backbones": (rf"{_HEX_16}\.(json|safetensors)|{_PARTIAL_FILE}", "downloaded or read again on demand"),
    "downloads": (rf"{_HEX_32}/{_HEX_16}(\.fresh)?/.+", "partial downloads restart"),
    "slurm": (rf"{_HEX_32}/.+", "job logs are deleted, and pending jobs fail"),
}


@dataclass(frozen=True)
class CacheEntry:
    """One cache or prepared dataset."""

    name: str
    directory: Path
    files: list[Path]
    size: int  # in bytes
    cost: str  # the consequence of deleting it
    is_only_copy: bool = False  # True for a dataset whose source no longer contains all of its images

    def delete_files(self) -> None:
        """Delete `files`, and the directories that become empty."""
        # JSON files reference the others, so they are deleted first.
        for path in sorted(self.files, key=lambda path: path.suffix != ".json"):
            path.unlink(missing_ok=True)
        directories = {
            parent for path in self.files for parent in path.parents if parent.is_relative_to(self.directory)
        }
        for directory in sorted(directories, reverse=True):
            with suppress(OSError):  # The directory is not empty.
                directory.rmdir()


def list_cache_entries(*, compare_contents: bool = False) -> list[CacheEntry]:
    """Return one entry per cache in `CACHES` and per prepared dataset, and one for the files of killed processes.

    Args:
        compare_contents: Determine `is_only_copy` by reading every source image, instead of counting them.
    """
    entries = [
        _scan_cache(name, get_cache_directory() / name, pattern, cost) for name, (pattern, cost) in CACHES.items()
    ]
    entries.append(_scan_partial_files())
    for name, manifest in load_all_manifests().items():
        is_only_copy = not is_source_complete(manifest, compare_contents=compare_contents)
        cost = "its source lacks images, so this is the only copy" if is_only_copy else "needs `prepare` again"
        directory = get_dataset_directory(name)
        entries.append(_scan_cache(f"datasets/{name}", directory, DATASET_FILE_PATTERN, cost, is_only_copy))
    return entries


def delete_caches(names: Iterable[str]) -> list[CacheEntry]:
    """Delete caches, and return their entries. If any name is unknown, nothing is deleted.

    Args:
        names: Cache names, dataset names, "datasets" or "all". The last two skip entries with `is_only_copy`.
    """
    names = [name.lower() for name in names]
    entries = list_cache_entries(compare_contents="all" in names or "datasets" in names)
    selected: dict[str, CacheEntry] = {}
    for name in names:
        if name in ("all", "datasets"):
            for entry in entries:
                if entry.is_only_copy:
                    log_message(f"Skipped {entry.name}: {entry.cost}. Pass its name to delete it.")
                elif name == "all" or entry.name.startswith("datasets/"):
                    selected[entry.name] = entry
        elif match := next((entry for entry in entries if entry.name in (name, f"datasets/{name}")), None):
            selected[match.name] = match
        else:
            raise make_unknown_name_error("cache", name, [*(entry.name for entry in entries), "datasets", "all"])
    for entry in selected.values():
        entry.delete_files()
    return list(selected.values())


def _scan_cache(name: str, directory: Path, pattern: str, cost: str, is_only_copy: bool = False) -> CacheEntry:
    matches = (path for path in directory.rglob("*") if re.fullmatch(pattern, path.relative_to(directory).as_posix()))
    files = [path for path in matches if path.is_file()]
    return CacheEntry(name, directory, files, sum(path.stat().st_size for path in files), cost, is_only_copy)


def _scan_partial_files() -> CacheEntry:
    """Return the temporary files next to results and outputs, and the files of datasets that were never committed."""
    cache_directory, cost = get_cache_directory(), "none; these are incomplete files of killed processes"
    records = _scan_cache("", cache_directory / PARTIAL_RECORD_DIRECTORY, _PARTIAL_FILE, cost).files
    files = []
    for record in records:
        with suppress(FileNotFoundError):  # The write has completed.
            files += [Path(os.fsdecode(record.read_bytes()), record.name), record]
    for directory in cache_directory.glob("datasets/*/"):
        if not ((directory / "manifest.json").exists() or is_locked("prepare", directory.name)):
            files += _scan_cache("", directory, DATASET_FILE_PATTERN, cost).files
    files = [path for path in files if path.is_file()]
    return CacheEntry("partial", cache_directory, files, sum(path.stat().st_size for path in files), cost)
