"""Preparing a dataset: locate its source, validate it, and commit it to the image store atomically."""

import re
import shlex
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from cilbench.data.catalog import (
    DIGITS,
    ArchiveConfig,
    DatasetConfig,
    list_benchmarks,
    load_catalog,
    normalize_dataset_name,
)
from cilbench.data.download import compute_md5, download_archive, get_download_directory
from cilbench.data.ingest import IngestedIndex, check_disk_space, ingest_source
from cilbench.data.manifest import (
    DATASET_FILE_PATTERN,
    Manifest,
    get_dataset_directory,
    load_all_manifests,
    load_manifest,
)
from cilbench.data.recovery import source_contains_images
from cilbench.data.sources import digits, open_source
from cilbench.data.sources.base import Source
from cilbench.data.splits import Split
from cilbench.data.store import ImageStore
from cilbench.errors import CilbenchError, make_unknown_name_error
from cilbench.filesystem import acquire_lock, hash_json, open_atomic, write_atomic
from cilbench.progress import format_count, log_message
from cilbench.results.schema import Partition

RELEASES = ("authors", "original")
# Reading the same path again may drop this fraction of the images. More indicates an unrelated or partial source.
MAX_REMOVED_FRACTION = 0.5


def prepare_dataset(name: str, path: Path | None = None, release: str | None = None, force: bool = False) -> Manifest:
    """Store a dataset in the cache directory and return its manifest.

    Args:
        name: A name from the catalog, the name of a prepared dataset, or a new name if `path` is set.
        path: A directory, archive, CSV or Parquet file. The default is the catalog entry's path, then the
            path that the dataset was last prepared from, then the catalog entry's download.
        release: Which archive to download, "authors" or "original". It is ignored if there is a path.
        force: Ignore the stored version: download again, sample the test set from scratch, and replace
            images that have no other copy.
    """
    name, catalog = normalize_dataset_name(name), load_catalog()
    if release not in (None, *RELEASES):
        raise make_unknown_name_error("source", release, RELEASES)
    if name == DIGITS and path:
        raise CilbenchError(f"'{DIGITS}' is a built-in dataset.\nUse a different name for {path}.")
    with acquire_lock("prepare", name, description=f"preparing {name}"):
        previous = load_manifest(name)
        if not (name in catalog or path or previous):
            hint = f"Choose from {', '.join(catalog)}, or use your own images: cilbench prepare {name} --from PATH"
            raise make_unknown_name_error("dataset", name, [*catalog, *load_all_manifests()], hint)
        config = catalog.get(name, DatasetConfig())
        builder = _DatasetBuilder(name, config, None if force else previous)
        if path := path or config.path:
            return builder.build_from_path(path.expanduser().absolute())
        if previous and not release and Path(previous.origin).is_absolute() and not (force and config.archive):
            if Path(previous.origin).exists():  # its contents may have changed
                log_message(f"Reading {previous.origin} again")
                return builder.build_from_path(Path(previous.origin))
            if force:
                raise CilbenchError(
                    f"{previous.origin} no longer exists.\nPass the new path: cilbench prepare {name} --from PATH"
                )
            log_message(f"{previous.origin} no longer exists, so {name} is unchanged")
            return previous
        if name == DIGITS:
            return builder.previous_manifest or builder.write_dataset(
                digits.read_source(), "scikit-learn", is_verified=False
            )
        use_original = config.original and (not config.archive or (previous and previous.drawn))
        return builder.build_from_download(release or ("original" if use_original else None))


@dataclass
class _DatasetBuilder:
    name: str
    config: DatasetConfig
    previous_manifest: Manifest | None

    def build_from_download(self, release: str | None) -> Manifest:
        archive, previous = self._get_archive(release), self.previous_manifest
        if previous and previous.origin == archive.md5 and self._matches_config(previous):
            return previous
        if self.config.licence:
            log_message(f"Licence of {self.name}: {self.config.licence}.")
        path = download_archive(archive, f"cilbench prepare {self.name}")
        with self._open_download(path) as source:
            manifest = self.write_dataset(source, archive.md5, is_verified=archive is self.config.archive)
        shutil.rmtree(get_download_directory(archive))  # the store now contains the same image files
        return manifest

    def build_from_path(self, path: Path) -> Manifest:
        if (directory := get_dataset_directory(self.name)).resolve().is_relative_to(path.resolve()):
            raise CilbenchError(
                f"The source {path} contains the output directory {directory}.\n"
                "Pass the directory of the images, or set CILBENCH_HOME to a directory outside the source."
            )
        archive = self.config.archive
        is_verified = bool(archive and path.is_file() and compute_md5(path) == archive.md5)
        if archive and path.name == archive.file and not is_verified:
            log_message(f"{path} is not the published {archive.file}: its MD5 is not {archive.md5}.")
        with open_source(path, self.config.pickles) as source:
            return self.write_dataset(source, str(path), is_verified=is_verified)

    def write_dataset(self, source: Source, origin: str, *, is_verified: bool) -> Manifest:
        """Write the images and the index, then commit the manifest. `is_verified`: the MD5 is `config.archive`'s."""
        directory = get_dataset_directory(self.name)
        directory.mkdir(parents=True, exist_ok=True)
        check_disk_space(source, directory)
        stem = directory / uuid.uuid4().hex
        is_test_sampled = not source.has_test
        try:
            with open_atomic(stem.with_suffix(".images")) as images_file:
                previous_store = self._open_previous_store()
                previous_partition = previous_store if previous_store and previous_store.manifest.drawn else None
                ingested = ingest_source(source, images_file, previous_partition)
            if previous_store:
                _check_replaceable(previous_store, ingested, origin)
            with open_atomic(stem.with_suffix(".parquet")) as index_file:
                pq.write_table(ingested.index, index_file, write_page_checksum=True)
            manifest = Manifest(
                name=self.name,
                fingerprint=hash_json(ingested.fingerprint, ingested.classes, self.config.shuffle),
                files=stem.name,
                classes=ingested.classes,
                train=ingested.train_count,
                test=ingested.test_count,
                partition=self._classify_partition(ingested, is_verified=is_verified, is_test_sampled=is_test_sampled),
                drawn=is_test_sampled,
                origin=origin,
                split=self._get_default_split(len(ingested.classes)),
                preprocess=self.config.preprocess,
                shuffle=self.config.shuffle,
            )
            write_atomic(directory / "manifest.json", manifest.model_dump_json(indent=1))
        finally:
            _remove_unused_files(self.name)
        if self.previous_manifest and self.previous_manifest.fingerprint != manifest.fingerprint:
            log_message(f"{self.name} has changed. Reports mark results on the previous version as out of date.")
        return manifest

    def _get_archive(self, release: str | None) -> ArchiveConfig:
        if archive := self.config.get_archive(release):
            return archive
        kind = "original release" if release == "original" else "archive"
        raise CilbenchError(
            f"{self.name} has no {kind} to download.\nPass a local copy: cilbench prepare {self.name} --from PATH"
        )

    def _matches_config(self, manifest: Manifest) -> bool:
        """Return False if the user's catalog entry has changed since `manifest` was written."""
        if self.name in list_benchmarks():
            return True
        counts = len(manifest.classes), manifest.train, manifest.test
        defaults = self._get_default_split(len(manifest.classes)), self.config.preprocess, self.config.shuffle
        stored_defaults = manifest.split, manifest.preprocess, manifest.shuffle
        return defaults == stored_defaults and not self._has_count_mismatch(counts)

    def _get_default_split(self, class_count: int) -> str:
        return self.config.split or str(Split.from_class_count(class_count))

    def _has_count_mismatch(self, counts: tuple[int, int, int]) -> bool:
        return any(expected not in (None, actual) for expected, actual in zip(self.config.counts, counts, strict=True))

    @contextmanager
    def _open_download(self, path: Path) -> Iterator[Source]:
        try:
            with open_source(path, self.config.pickles) as source:
                yield source
        except (CilbenchError, OSError) as error:
            raise CilbenchError(
                f"{error}\nThe download was not deleted. To retry with it, or with an extracted copy: "
                f"cilbench prepare {self.name} --from {shlex.quote(str(path))}"
            ) from error

    def _open_previous_store(self) -> ImageStore | None:
        if self.previous_manifest:
            with suppress(CilbenchError):  # a corrupt store must not block the `prepare` that repairs it
                return ImageStore(self.previous_manifest)
        return None

    def _classify_partition(self, ingested: IngestedIndex, *, is_verified: bool, is_test_sampled: bool) -> Partition:
        config, class_count = self.config, len(ingested.classes)
        if config.classes not in (None, class_count):
            raise CilbenchError(
                f"{self.name} has {config.classes} classes, but this source has {class_count}.\n"
                "Prepare it under a different name."
            )
        has_mismatch = self._has_count_mismatch((class_count, ingested.train_count, ingested.test_count))
        mismatch_message = (
            f"Expected {config.train or 'any'} / {config.test or 'any'} training / test images in {self.name}, "
            f"got {ingested.train_count} / {ingested.test_count}"
        )
        if self.name not in list_benchmarks():
            if has_mismatch:
                raise CilbenchError(f"{mismatch_message}.\nCorrect the source, or its entry in datasets.toml.")
            return "own images"
        if is_verified and has_mismatch:
            raise CilbenchError(
                f"{mismatch_message}. The checksum matches, so this is a bug in cilbench or its catalog; "
                "please report it."
            )
        if is_verified:
            return "checksum verified"
        if has_mismatch or is_test_sampled:
            cause = "The test set was sampled by cilbench" if is_test_sampled else mismatch_message
            log_message(f"{cause}, so results will not be compared with published results.")
            return "other partition"
        return "counts match"


def _check_replaceable(previous_store: ImageStore, ingested: IngestedIndex, origin: str) -> None:
    """Raise CilbenchError if replacing `previous_store` with `ingested` would delete the only copy of its images."""
    previous = previous_store.manifest
    if not Path(previous.origin).is_absolute():  # a download
        return
    new_keys = set(ingested.index["image"].to_pylist())
    removed_rows = [row for row, key in enumerate(previous_store.get_keys()) if key not in new_keys]
    is_same_source = Path(origin).resolve() == Path(previous.origin).resolve()
    max_removed_count = MAX_REMOVED_FRACTION * len(previous_store.labels) if is_same_source else 0
    if len(removed_rows) > max_removed_count and not source_contains_images(previous_store, removed_rows):
        raise CilbenchError(
            f"The new source lacks {format_count(len(removed_rows), 'image')} of {previous.name}, and "
            f"{previous.origin} no longer has them all, so the prepared dataset is the only copy.\n"
            "Use another dataset name, or replace the dataset and its test set with --force."
        )


def _remove_unused_files(name: str) -> None:
    """Delete the files of previous versions and of failed or interrupted `prepare` calls."""
    manifest = load_manifest(name)
    used_stems = "manifest", manifest and manifest.files
    for path in get_dataset_directory(name).iterdir():
        if re.fullmatch(DATASET_FILE_PATTERN, path.name) and path.stem not in used_stems:
            path.unlink(missing_ok=True)
