"""Reader for a CSV file with one row per image: its path, its label and, optionally, its subset."""

import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cilbench.data.sources.base import (
    LABEL_COLUMNS,
    MISSING_LABELS,
    Sample,
    Source,
    Subset,
    check_size,
    find_column,
    find_split_column,
    normalize_text,
    parse_subset,
    select_evaluation_subset,
)
from cilbench.errors import CilbenchError

SUFFIXES = (".csv", ".tsv", ".txt")
PATH_COLUMNS = ("path", "filepath", "filepaths", "imagepath", "filename", "file", "image")
MAX_HEADER_LINE = 20  # spreadsheet exports often have title lines above the header


class _Row(NamedTuple):
    line_number: int
    name: str  # the image path as written in the file
    label: str  # empty if missing
    subset: Subset | None


def read_source(csv_path: Path) -> Source:
    """Validate a CSV index and return the images that it lists.

    Args:
        csv_path: A UTF-8 file delimited by commas, semicolons, tabs or pipes. Image paths are relative to
            its directory.
    """
    rows = list(_parse_rows(csv_path))
    labeled_subsets = {row.subset for row in rows if row.label}
    if None in labeled_subsets and len(labeled_subsets) > 1:
        line_number = next(row.line_number for row in rows if not row.subset)
        raise CilbenchError(f"{csv_path}, line {line_number}: the split is empty, but other rows have one.")
    evaluation_subset = select_evaluation_subset(labeled_subsets)
    row_by_path: dict[Path, _Row] = {}
    skipped_files, size_bytes = [], 0
    for row in rows:
        if row.subset not in (None, "train", evaluation_subset):
            skipped_files.append(row.name)
            continue
        # Path.expanduser raises for a file name such as "~a.png".
        path = csv_path.parent / os.path.expanduser(row.name.replace("\\", "/"))  # noqa: PTH111
        if not path.is_file():
            raise CilbenchError(
                f"{csv_path}, line {row.line_number}: there is no image '{row.name}'.\n"
                "Paths are relative to the directory of the CSV file."
            )
        if not row.label:
            raise CilbenchError(f"{csv_path}, line {row.line_number}: {row.name} has no label.")
        if path in row_by_path:
            raise CilbenchError(
                f"{csv_path} lists {row.name} twice, on lines {row_by_path[path].line_number} and {row.line_number}."
            )
        row_by_path[path] = row
        size_bytes += check_size(row.name, path.stat().st_size)
    samples = (
        Sample(normalize_text(str(path)), row.label, row.subset not in (None, "train"), path.read_bytes())
        for path, row in row_by_path.items()
    )
    skipped_labels = {row.label for row in rows if row.label and row.subset not in (None, "train", evaluation_subset)}
    return Source(samples, len(row_by_path), size_bytes, evaluation_subset is not None, skipped_files, skipped_labels)


def is_csv_index(text: str) -> bool:
    """Return whether a file has the header of a CSV index.

    Args:
        text: The start of the file.
    """
    return _find_header(text.splitlines()) is not None


def _parse_rows(csv_path: Path) -> Iterator[_Row]:
    try:
        lines = csv_path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError as error:
        raise CilbenchError(f"{csv_path} is not UTF-8 text.\nSave it as 'CSV UTF-8'.") from error
    if (header_match := _find_header(lines)) is None:
        raise CilbenchError(
            f"{csv_path} has no header with a path column and a label column.\nAdd the first line: path,label,split"
        )
    header_line_number, delimiter, header = header_match
    # With strict=True, csv.reader rejects spaces after a closing quote.
    trailing_spaces = re.compile(rf'(?<=") +(?=[{delimiter}]|\r?$)')
    body_lines = (trailing_spaces.sub("", line) for line in lines[header_line_number:])
    reader = csv.reader(body_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    records, line_number = {}, header_line_number
    try:
        for cells in reader:
            line_number = header_line_number + reader.line_num
            if not "".join(cells).strip() or cells == header or re.match(r"#(\s|$)", cells[0]):
                continue
            if "".join(cells[len(header) :]).strip():
                raise CilbenchError(
                    f"{csv_path}, line {line_number}: expected {len(header)} cells, got {len(cells)}.\n"
                    f"Quote every cell that contains '{delimiter}'."
                )
            records[line_number] = dict(zip(header, map(str.strip, cells), strict=False))
    except csv.Error as error:
        raise CilbenchError(
            f"{csv_path}, line {line_number + 1}: a quote is misplaced or unclosed ({error})."
        ) from error
    column_names = [find_column(header, PATH_COLUMNS), find_column(header, LABEL_COLUMNS)]
    other_columns = {
        column: [record.get(column) for record in records.values()] for column in header if column not in column_names
    }
    column_names.append(find_split_column(other_columns))
    for line_number, record in records.items():
        name, label, split = (record.get(column, "") if column else "" for column in column_names)
        if split and not parse_subset(split):
            raise CilbenchError(f"{csv_path}, line {line_number}: the split '{split}' is not train, test or val.")
        label = "" if label in MISSING_LABELS else " ".join(normalize_text(label).split())
        yield _Row(line_number, name, label, parse_subset(split))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Return the 1-based line number, delimiter and cells of the first line with a path and a label column."""
    for line_number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if find_column(cells, PATH_COLUMNS) and find_column(cells, LABEL_COLUMNS):
                return line_number, delimiter, cells
    return None
