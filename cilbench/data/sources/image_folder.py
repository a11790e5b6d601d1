"""Reader for image files in one directory per class, on disk or in an archive."""

import re
from collections.abc import Iterator
from io import BytesIO

from PIL import Image

from cilbench.data.decode import FORMATS
from cilbench.data.sources.base import Sample, Source, check_size, normalize_text
from cilbench.data.sources.containers import Container
from cilbench.data.sources.layout import find_ambiguous_directory, find_skipped_classes, infer_layout
from cilbench.errors import CilbenchError, format_truncated_list

SUPPORTED_SUFFIXES = {
    "jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm", "pbm", "pnm", "avif", "jp2",
}  # fmt: skip
UNSUPPORTED_SUFFIXES = {
    "heic", "heif", "hif", "jxl", "svg", "psd", "eps", "exr", "hdr", "tga", "dcm", "dicom", "ico", "pcx",
    "dng", "cr2", "cr3", "nef", "arw", "orf", "raf", "rw2", "pef", "dds", "qoi", "jxr",
}  # fmt: skip
TEXT_SUFFIXES = {"txt", "md", "csv", "json", "xml", "yaml", "yml", "py", "ipynb", "html", "ini"}
SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__"}
FORMAT_HINT = "For a CSV index, pass the CSV file itself. Parquet files must be extracted from their archive."
# The magic numbers of JPEG, PNG, TIFF, HEIF and DICOM.
SIGNATURES = re.compile(rb"\xff\xd8\xff|\x89PNG|II\*\0|MM\0\*|.{4}ftyp(heic|heix|mif1)|.{128}DICM", re.DOTALL)


def list_image_files(container: Container) -> list[str]:
    """Return the names of all images, including corrupt and unsupported ones, so that they can be reported.

    Args:
        container: A directory or archive. It is an error if it has no images, or has iCloud placeholders.
    """
    if placeholders := [
        name
        for name in container.sizes
        if _get_suffix(name) == "icloud" and _get_suffix(name[:-7]) in SUPPORTED_SUFFIXES
    ]:
        raise CilbenchError(
            f"These files are iCloud placeholders: {format_truncated_list(placeholders)}.\nDownload the images first."
        )
    if not (image_names := [name for name in container.sizes if _is_image(container, name)]):
        raise CilbenchError(f"{container.path} contains no images.\n{FORMAT_HINT}")
    return image_names


def read_source(container: Container) -> Source:
    """Return the images in class directories. All other files are listed in `skipped_files`.

    Args:
        container: A directory or archive, with a layout that `infer_layout` accepts.
    """
    image_names = list_image_files(container)
    image_directories = {_get_parent(name) for name in image_names}
    assignments = infer_layout(image_directories, str(container.path))
    labeled_names = [name for name in image_names if _get_parent(name) in assignments]
    if unsupported_names := [name for name in labeled_names if _get_suffix(name) in UNSUPPORTED_SUFFIXES]:
        raise CilbenchError(
            f"Unsupported image format: {format_truncated_list(unsupported_names)}.\n"
            "Convert the files to JPEG or PNG, or remove them."
        )

    def iter_samples() -> Iterator[Sample]:
        for name in labeled_names:
            label, is_test = assignments[_get_parent(name)]
            yield Sample(normalize_text(name), normalize_text(label), is_test, container.read(name))

    size_bytes = sum(check_size(name, container.sizes[name]) for name in labeled_names)
    has_test = any(is_test for _, is_test in assignments.values())
    unlabeled_names = [name for name in image_names if _get_parent(name) not in assignments]
    non_image_names = sorted(container.sizes.keys() - image_names, key=lambda name: (_is_hidden(name), name))
    return Source(
        iter_samples(),
        len(labeled_names),
        size_bytes,
        has_test,
        unlabeled_names + non_image_names,
        skipped_labels=set(map(normalize_text, find_skipped_classes(image_directories, assignments))),
        ambiguous_directory=find_ambiguous_directory(assignments),
    )


def list_files_with_suffix(container: Container, suffix: str) -> list[str]:
    """Return the names of the non-hidden files that have a suffix.

    Args:
        container: A directory or archive.
        suffix: The suffix in lower case, without the dot.
    """
    return [name for name in container.sizes if _get_suffix(name) == suffix and not _is_hidden(name)]


def _get_parent(name: str) -> str:
    return name.rpartition("/")[0]


def _get_suffix(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[2].lower()


def _is_hidden(name: str) -> bool:
    return any((part.startswith(".") and part != "..") or part in SYSTEM_DIRECTORIES for part in name.split("/"))


def _is_image(container: Container, name: str) -> bool:
    if _is_hidden(name) or (suffix := _get_suffix(name)) in TEXT_SUFFIXES:
        return False
    if suffix in SUPPORTED_SUFFIXES or suffix in UNSUPPORTED_SUFFIXES:
        return True
    # Scraped images often have a missing or wrong suffix. A file with an image header counts even if it is corrupt.
    header = container.read(name, 1 << 20)
    try:
        Image.open(BytesIO(header), formats=FORMATS)
    except Image.UnidentifiedImageError:
        return bool(SIGNATURES.match(header))
    except OSError, ValueError, Image.DecompressionBombError:
        pass
    return True
