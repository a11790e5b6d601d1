"""Reading images for `predict` and `learn` directly from their source, without preparing a dataset."""

import mmap
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

from cilbench.data.ingest import (
    SORT_KEYS,
    check_disk_space,
    check_duplicate_classes,
    copy_images,
    hash_samples,
    normalize_class_name,
)
from cilbench.data.sources import image_folder, open_source
from cilbench.data.sources.base import Sample, check_size
from cilbench.data.sources.containers import open_container
from cilbench.errors import CilbenchError, format_truncated_list


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Expand paths into a list of image files.

    Args:
        paths: Files, which are returned unchanged, and directories, which are searched recursively.
    """
    files = []
    for path in paths:
        if path.is_dir():
            with open_container(path) as container:
                files += [path / name for name in image_folder.list_image_files(container)]
        elif path.is_file():
            files.append(path)
        else:
            raise CilbenchError(f"There is no file or directory {path}.")
    return files


def hash_image_files(files: Sequence[Path], *, ignore_metadata: bool) -> list[str]:
    """Return each file's pixel hash, raising CilbenchError if any file cannot be decoded.

    Args:
        files: The image files.
        ignore_metadata: The decoding mode; see `decode_image`.
    """
    for file in files:
        check_size(str(file), file.stat().st_size)
    samples = (Sample(str(file), "", False, file.read_bytes()) for file in files)
    return [keys[ignore_metadata] for batch in hash_samples(samples, len(files)) for _, keys in batch]


@contextmanager
def open_training_images(
    path: Path, known_classes: Collection[str], *, ignore_metadata: bool
) -> Iterator[tuple[list[str], list[str], Callable[[int], bytes]]]:
    """Yield (keys, class names, read_image) for a source's training images, in the order of a prepared dataset.

    Args:
        path: A source that `open_source` accepts. If it has a test set, those images are skipped.
        known_classes: The model's classes. Every other class in the source must have training images.
        ignore_metadata: The decoding mode that the keys refer to; see `decode_image`.
    """
    with open_source(path, {}) as source, TemporaryFile() as images_file:
        if source.ambiguous_directory:
            raise CilbenchError(
                f"In {path}, '{source.ambiguous_directory}' could be one class, or the parent of class directories.\n"
                "If it is one class, move its images out of its subdirectories, or list them in a CSV. "
                "Otherwise, pass that directory, extracted if it is in an archive."
            )
        check_disk_space(source, Path(gettempdir()))
        source_labels = set(source.skipped_labels)

        def iter_train_samples() -> Iterator[Sample]:
            for sample in source.samples:
                source_labels.add(sample.label)
                if not sample.is_test:
                    yield sample

        index = copy_images(replace(source, samples=iter_train_samples()), images_file)
        images_file.flush()
        columns = index.sort_by(SORT_KEYS).to_pydict()
        check_duplicate_classes(sorted(set(columns["label"])))
        covered_names = set(map(normalize_class_name, {*known_classes, *columns["label"]}))
        if missing_names := sorted(name for name in source_labels if normalize_class_name(name) not in covered_names):
            raise CilbenchError(
                "These classes have validation or test images but no training images: "
                f"{format_truncated_list(missing_names)}.\nAdd training images, or remove the classes."
            )
        offsets, lengths = columns["offset"], columns["length"]
        with mmap.mmap(images_file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            keys = columns["literal" if ignore_metadata else "image"]
            yield keys, columns["label"], lambda row: content[offsets[row] : offsets[row] + lengths[row]]
