"""The types that all readers return, and their shared parsing rules."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from io import BytesIO
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from cilbench.errors import CilbenchError

MAX_FILE_BYTES = 2 * 10**9
MAX_TOTAL_BYTES = 10**12

MISSING_LABELS = ("#N/A", "NaN", "nan", "NULL")  # null markers in spreadsheet and database exports
LABEL_COLUMNS = ("label", "labels", "finelabel", "class", "classname", "category")
SPLIT_COLUMNS = ("split", "set", "subset", "partition")

Subset = Literal["train", "test", "validation"]

_SUBSET_ALIASES: dict[str, Subset] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation"),
}


class Sample(NamedTuple):
    """One labeled image."""

    name: str  # identifies the image in messages
    label: str  # class name
    is_test: bool
    data: bytes  # contents of the image file


@dataclass
class Source:
    """A stream of samples, with the totals that are known before it is read."""

    samples: Iterable[Sample]
    sample_count: int
    size_bytes: int  # after decompressing the archive
    has_test: bool  # if false, ingestion samples a test set
    skipped_files: list[str] = field(default_factory=list)
    skipped_labels: set[str] = field(default_factory=set)  # the classes of a validation set that a test set supersedes
    ambiguous_directory: str | None = None  # either one class with subdirectories, or the parent of the classes


def parse_subset(name: str) -> Subset | None:
    """Return the subset that a name refers to, or None if it refers to none or to several.

    Args:
        name: A directory name, file name or cell value, such as "TrainSet", "val" or "seg_test".
    """
    words = (word.lower().removesuffix("set") for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name))
    subsets = {_SUBSET_ALIASES[word] for word in words if word in _SUBSET_ALIASES}
    return subsets.pop() if len(subsets) == 1 else None


def select_evaluation_subset(labeled_subsets: Collection[Subset | None]) -> Subset | None:
    """Return "test" if it is available, otherwise "validation" if it is available, otherwise None.

    Args:
        labeled_subsets: The subsets that have labeled images.
    """
    return "test" if "test" in labeled_subsets else "validation" if "validation" in labeled_subsets else None


def find_column(column_names: Iterable[str], candidates: Iterable[str]) -> str | None:
    """Return the column name that matches the earliest candidate, ignoring case, spaces and punctuation.

    Args:
        column_names: The names in a table's header.
        candidates: Lowercase alphanumeric names, in order of preference.
    """
    name_by_key = {re.sub(r"[\W_]", "", name.lower()): name for name in column_names}
    return next((name_by_key[candidate] for candidate in candidates if candidate in name_by_key), None)


def find_split_column(columns: Mapping[str, Iterable[object]]) -> str | None:
    """Return the column named in SPLIT_COLUMNS, or else the first whose values are all subset names.

    Args:
        columns: The values by column name, excluding the image and label columns.
    """

    def contains_subset_names(values: Iterable[object]) -> bool:
        subsets = {_SUBSET_ALIASES.get(str(value).strip().lower()) for value in values if value}
        return "train" in subsets and None not in subsets

    return find_column(columns, SPLIT_COLUMNS) or next(
        (name for name, values in columns.items() if contains_subset_names(values)), None
    )


def normalize_text(text: str) -> str:
    """Convert to NFC, and remove surrounding whitespace, zero-width characters and ANSI color codes.

    Args:
        text: A file or class name. macOS stores names in NFD, and exported tables contain invisible characters.
    """
    visible_text = re.sub(r"[\0\u200b\ufeff]|\x1b\[[\d;]*m", "", text.encode(errors="backslashreplace").decode())
    return unicodedata.normalize("NFC", visible_text).strip()


def check_size(name: str, size_bytes: int) -> int:
    """Return `size_bytes`, raising CilbenchError if it exceeds MAX_FILE_BYTES.

    Args:
        name: The file to name in the message.
        size_bytes: Its uncompressed size.
    """
    if size_bytes > MAX_FILE_BYTES:
        raise CilbenchError(
            f"{name} is {size_bytes / 1e9:,.1f} GB; the limit for one image is {MAX_FILE_BYTES / 1e9:.0f} GB."
        )
    return size_bytes


def encode_ppm(pixels: np.ndarray) -> bytes:
    """Encode pixels as a lossless image file, for sources that store raw arrays.

    Args:
        pixels: uint8, [height, width] or [height, width, 3].
    """
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, "PPM")
    return buffer.getvalue()
