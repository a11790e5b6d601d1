"""The dataset catalog: the built-in `datasets.toml`, merged with an optional user catalog."""

import os
import re
import tomllib
import unicodedata
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, StringConstraints

from cilbench.data.splits import Split
from cilbench.errors import CilbenchError, validate_model

DIGITS = "digits"

Md5 = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern="^[0-9a-fA-F]{32}$")]


class ArchiveConfig(BaseModel):
    """A downloadable archive: its file name, its checksum, and the URLs to try in order."""

    model_config = ConfigDict(extra="forbid")

    file: str = Field(pattern=r"^\w[^/\\]*$")
    md5: Md5
    urls: list[Annotated[str, StringConstraints(pattern="^https?://")]] = Field(min_length=1)


class DatasetConfig(BaseModel):
    """One catalog entry, with the keys of docs/datasets.md. A dataset without an entry uses the defaults."""

    model_config = ConfigDict(extra="forbid")

    title: str = ""
    split: Annotated[str, AfterValidator(lambda text: str(Split.parse(text)))] | None = None
    preprocess: Literal["paper", "native", "light"] = "native"
    shuffle: bool = True
    classes: PositiveInt | None = None
    train: PositiveInt | None = None
    test: PositiveInt | None = None
    licence: str = ""
    citation: str = ""
    path: Path | None = None
    archive: ArchiveConfig | None = None
    original: ArchiveConfig | None = None
    pickles: dict[str, Md5] = {}

    @property
    def counts(self) -> tuple[int | None, int | None, int | None]:
        """The expected numbers of classes, training images and test images. None means unchecked."""
        return self.classes, self.train, self.test

    def get_archive(self, release: str | None) -> ArchiveConfig | None:
        """Return the archive of a release, or None if the entry has none.

        Args:
            release: "original" selects the `original` key; any other value selects `archive`. It is
                ignored for CIFAR-100, which has a single release and partition.
        """
        return self.original if release == "original" and not self.pickles else self.archive


def normalize_dataset_name(text: str) -> str:
    """Return a dataset name in lower case, after checking that it is also a valid directory name.

    Args:
        text: The name as the user typed it.
    """
    name = unicodedata.normalize("NFC", text).strip().lower()
    if not re.fullmatch(r"\w[\w.-]{0,59}", name):
        raise CilbenchError(
            f"Invalid dataset name '{text}'.\n"
            "Use up to 60 letters, digits and hyphens, and pass a path with --from: cilbench prepare birds --from PATH"
        )
    return name


def list_benchmarks() -> list[str]:
    """Return the names of the built-in datasets, excluding the demo dataset `digits`."""
    return [name for name in _read_builtin_catalog() if name != DIGITS]


def load_catalog() -> dict[str, DatasetConfig]:
    """Return the built-in entries, merged with those of `$CILBENCH_DATASETS` (default: `./datasets.toml`)."""
    builtin_tables = _read_builtin_catalog()
    catalog = {name: DatasetConfig(**table) for name, table in builtin_tables.items()}
    path_override = os.environ.get("CILBENCH_DATASETS")
    path = Path(path_override or "datasets.toml").expanduser()
    user_tables = read_toml(path) if path_override or path.is_file() else {}
    for key, table in user_tables.items():
        try:
            name = normalize_dataset_name(key)
            if not isinstance(table, dict):
                raise CilbenchError(f"Expected a table named after a dataset, such as [birds], got {table!r}.")
            if name in builtin_tables:
                catalog[name] = _apply_mirror_urls(builtin_tables[name], table)
            else:
                catalog[name] = _parse_user_entry(table, path.parent)
        except CilbenchError as error:
            raise CilbenchError(f"{path}, [{key}]: {error}") from error
    return catalog


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a user's TOML file, raising CilbenchError for an encoding or syntax error.

    Args:
        path: A UTF-8 file, with or without a byte order mark.
    """
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise CilbenchError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise CilbenchError(f"{path} is not valid TOML: {error}.") from error


def _read_builtin_catalog() -> dict[str, Any]:
    # In a checkout, the resource is a symlink to the top-level datasets.toml; a wheel contains a copy.
    return tomllib.loads(resources.read_text("cilbench", "datasets.toml"))


def _parse_user_entry(table: dict[str, Any], base_directory: Path) -> DatasetConfig:
    config = validate_model(DatasetConfig, table, "key")
    if config.pickles:
        raise CilbenchError("The key 'pickles' is restricted to built-in datasets, because unpickling executes code.")
    if config.path:
        config.path = base_directory / config.path.expanduser()
    return config


def _apply_mirror_urls(builtin_table: dict[str, Any], user_table: dict[str, Any]) -> DatasetConfig:
    """Override only `urls`: any other change would invalidate the benchmark's partition label."""
    merged_table = dict(builtin_table)
    for key, value in user_table.items():
        if key in ("archive", "original") and key in builtin_table and isinstance(value, dict):
            merged_table[key] = builtin_table[key] | {"urls": value.get("urls", builtin_table[key]["urls"])}
            value = builtin_table[key] | value
        if value != merged_table.get(key):
            raise CilbenchError(
                f"Only the urls of a built-in dataset can be overridden, not '{key}'.\nUse a different dataset name."
            )
    return validate_model(DatasetConfig, merged_table, "key")
