"""Reader for Parquet files in the Hugging Face format: one column of image bytes and one of labels."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cilbench.data.sources.base import (
    LABEL_COLUMNS,
    Sample,
    Source,
    Subset,
    find_column,
    find_split_column,
    normalize_text,
    parse_subset,
    select_evaluation_subset,
)
from cilbench.errors import CilbenchError, format_truncated_list, reraise_resource_error


@dataclass
class _Shard:
    path: Path
    image_column: str
    labels: list[str | None]  # per row
    subsets: list[Subset | None]  # per row
    size_bytes: int


def has_image_column(path: Path) -> bool:
    """Return whether a file has a binary column, or a struct column with a "bytes" field.

    Args:
        path: A Parquet file.
    """
    with _open_parquet(path) as file:
        return any(_is_binary_type(field.type) for field in file.schema_arrow)


def read_source(directory: Path, shard_names: list[str], *, infer_subsets: bool) -> Source:
    """Return the labeled images of a set of Parquet files. Files without any labels are skipped.

    Args:
        directory: The directory that `shard_names` are relative to.
        shard_names: The POSIX paths of the files.
        infer_subsets: Derive each file's subset from a path such as `train-00000-of-00002.parquet`, and check
            that no file of a numbered series is missing.
    """
    subset_by_name = _parse_shard_subsets(directory, shard_names) if infer_subsets else dict.fromkeys(shard_names)
    all_shards = [_scan_shard(directory / name, subset) for name, subset in subset_by_name.items()]
    shards = [shard for shard in all_shards if any(shard.labels)]
    if not shards:
        raise CilbenchError(f"{all_shards[0].path} has no labels.")
    labeled_subsets = {
        subset for shard in shards for subset, label in zip(shard.subsets, shard.labels, strict=True) if label
    }
    if None in labeled_subsets and len(labeled_subsets) > 1:
        path = next(shard.path for shard in shards if None in shard.subsets)
        raise CilbenchError(f"{path} has rows without a train or test split, but other rows have one.")
    evaluation_subset = select_evaluation_subset(labeled_subsets)
    used_subsets = (None, "train", evaluation_subset)

    def iter_samples() -> Iterator[Sample]:
        for shard in shards:
            for index, data in enumerate(_iter_images(shard)):
                name, label, subset = f"{shard.path.name}, row {index}", shard.labels[index], shard.subsets[index]
                if subset in used_subsets:
                    if not (label and data):
                        raise CilbenchError(f"{name} has no {'image bytes' if label else 'label'}.")
                    yield Sample(normalize_text(name), label, subset not in (None, "train"), data)

    skipped_rows = [
        f"{shard.path.name}, row {index}"
        for shard in shards
        for index, subset in enumerate(shard.subsets)
        if subset not in used_subsets
    ]
    skipped_labels = {
        label
        for shard in shards
        for label, subset in zip(shard.labels, shard.subsets, strict=True)
        if label and subset not in used_subsets
    }
    unlabeled_files = [shard.path.name for shard in all_shards if not any(shard.labels)]
    sample_count = sum(len(shard.subsets) for shard in shards) - len(skipped_rows)
    size_bytes = sum(shard.size_bytes for shard in shards)
    has_test = evaluation_subset is not None
    return Source(iter_samples(), sample_count, size_bytes, has_test, unlabeled_files + skipped_rows, skipped_labels)


def _parse_shard_subsets(directory: Path, names: list[str]) -> dict[str, Subset | None]:
    subsets = {name: next(filter(None, map(parse_subset, reversed(name.split("/")))), None) for name in names}
    for subset in set(subsets.values()) - {None}:
        if len(parents := sorted({name.rpartition("/")[0] for name in names if subsets[name] == subset})) > 1:
            raise CilbenchError(
                f"{directory} has {subset} files in several directories: {format_truncated_list(parents)}.\n"
                "Pass one of these directories."
            )
    for pattern, shard_count in Counter(re.sub(r"\d+(?=-of-\d)", "*", name) for name in names).items():
        if (match := re.search(r"\*-of-(\d+)", pattern)) and (expected_count := int(match[1])) != shard_count:
            raise CilbenchError(
                f"Expected {expected_count} files named {pattern} in {directory}, got {shard_count}.\n"
                "Download the missing files."
            )
    return subsets


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        reraise_resource_error(error)
        raise CilbenchError(f"{path} is not a valid Parquet file ({error}).") from error


def _scan_shard(path: Path, file_subset: Subset | None) -> _Shard:
    """Read a file's labels and subsets, but not its images. `file_subset` is the subset that its path implies."""
    with _open_parquet(path) as file:
        schema = file.schema_arrow
        binary_columns = [field.name for field in schema if _is_binary_type(field.type)]
        image_column = binary_columns[0] if len(binary_columns) == 1 else find_column(binary_columns, ["image"])
        label_column = find_column(schema.names, LABEL_COLUMNS)
        if not (image_column and label_column):
            raise CilbenchError(
                f"Expected one column of image bytes and a 'label' column in {path}, got {', '.join(schema.names)}."
            )
        string_columns = [field.name for field in schema if _is_string_type(field.type) and field.name != label_column]
        table = file.read([label_column, *string_columns])
        size_bytes = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    classes = metadata.get("info", {}).get("features", {}).get(label_column, {}).get("names")
    if classes:  # disambiguate duplicate names: ImageNet has two classes named "crane"
        name_counts = Counter(classes)
        classes = [f"{name} ({index})" if name_counts[name] > 1 else name for index, name in enumerate(classes)]
    columns = table.to_pydict()
    label_values = columns.pop(label_column)
    is_unlabeled = all(value == -1 for value in label_values)  # the convention for a test set with hidden labels
    labels = [None if is_unlabeled else _decode_label(value, classes, path) for value in label_values]
    if split_column := find_split_column(columns):
        subsets = [parse_subset(str(value)) for value in columns[split_column]]
        if None in subsets:
            invalid_value = columns[split_column][subsets.index(None)]
            raise CilbenchError(f"{path}: the split '{invalid_value}' is not train, test or val.")
    else:
        subsets = [file_subset] * len(labels)
    # Hugging Face names the files of an unsplit dataset "train", so the column takes precedence over that name.
    if file_subset not in (None, "train") and set(subsets) != {file_subset}:
        raise CilbenchError(f"{path} is named as a {file_subset} file, but its column '{split_column}' disagrees.")
    return _Shard(path, image_column, labels, subsets, size_bytes)


def _is_binary_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return "bytes" in data_type.names
    return data_type in (pa.binary(), pa.large_binary())


def _is_string_type(data_type: pa.DataType) -> bool:
    return pa.types.is_dictionary(data_type) or data_type in (pa.string(), pa.large_string())


def _decode_label(value: object, classes: list[str] | None, path: Path) -> str | None:
    if isinstance(value, list | dict):
        raise CilbenchError(f"Expected one label per image in {path}, got a {type(value).__name__}.")
    if value is None or value != value or (classes and value == -1):  # value != value tests for NaN
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not (classes and isinstance(value, int)):
        return normalize_text(str(value))
    if not 0 <= value < len(classes):
        raise CilbenchError(f"{path} has the label {value}, but its metadata lists only {len(classes)} classes.")
    return normalize_text(classes[value])


def _iter_images(shard: _Shard) -> Iterator[bytes | None]:
    with _open_parquet(shard.path) as file:
        for batch in file.iter_batches(64, columns=[shard.image_column]):
            for value in batch[0].to_pylist():
                yield value["bytes"] if isinstance(value, dict) else value
