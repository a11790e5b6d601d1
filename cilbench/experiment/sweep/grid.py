"""Sweep files: TOML whose keys are the options of `run`. Each list of values is an axis of the grid."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from cilbench.backbone.aliases import WEIGHT_SUFFIXES
from cilbench.data.catalog import read_toml
from cilbench.errors import CilbenchError, make_unknown_name_error, validate_model
from cilbench.experiment.plan import RunRequest
from cilbench.experiment.sweep import list_builtin_sweeps

MAX_RUNS = 100_000
OPTION_NAMES = [field.alias or name for name, field in RunRequest.model_fields.items()]

TomlTable = dict[str, Any]


def read_grid(sweep: str, replacements: Mapping[str, object]) -> list[RunRequest]:
    """Return one request per grid point.

    Args:
        sweep: The path of a sweep file, or the name of a built-in sweep.
        replacements: Option values that replace those of every grid in the file.
    """
    path = _resolve_sweep_path(sweep)
    shared_table = read_toml(path)
    try:
        grids = _to_list(shared_table.pop("grid", [{}]), "grid")
        tables = [_merge_grid(shared_table, grid) | dict(replacements) for grid in grids]
        if (run_count := sum(prod(map(len, _get_axes(table).values())) for table in tables)) > MAX_RUNS:
            raise CilbenchError(f"The sweep has {run_count:,} runs; the limit is {MAX_RUNS:,}.")
        return [request for table in tables for request in _expand_grid(table, path.parent)]
    except CilbenchError as error:
        raise CilbenchError(f"{path}: {error}") from error


def _resolve_sweep_path(sweep: str) -> Path:
    path = Path(sweep).expanduser()
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise CilbenchError(f"Sweep file {path} does not exist.")
    builtin_sweeps = list_builtin_sweeps()
    if sweep.lower() not in builtin_sweeps:
        raise make_unknown_name_error("sweep", sweep, builtin_sweeps)
    return builtin_sweeps[sweep.lower()]


def _merge_grid(shared_table: TomlTable, grid: object) -> TomlTable:
    if not isinstance(grid, dict):
        raise CilbenchError("'grid' must be an array of tables. Start each with the line [[grid]].")
    if not all(isinstance(table.get("settings", {}), dict) for table in (shared_table, grid)):
        raise CilbenchError("'settings' must be a table, as in settings = { lr = [0.01, 0.1] }.")
    return shared_table | grid | {"settings": shared_table.get("settings", {}) | grid.get("settings", {})}


def _to_list(value: object, key: str) -> list[Any]:
    if value in ([], ()):
        raise CilbenchError(f"The list '{key}' is empty.")
    return list(value) if isinstance(value, list | tuple) else [value]


def _get_axes(table: TomlTable) -> dict[tuple[str, bool], list[Any]]:
    """Map (key, is_setting) to its values. `method` is no axis: a setting need only apply to one method listed."""
    options = {(key, False): _to_list(value, key) for key, value in table.items() if key not in ("method", "settings")}
    return options | {(key, True): _to_list(value, key) for key, value in table["settings"].items()}


def _expand_grid(table: TomlTable, base_directory: Path) -> Iterator[RunRequest]:
    if option_keys := [key for key in table["settings"] if key in OPTION_NAMES]:
        raise CilbenchError(f"'{option_keys[0]}' is an option, not a setting.\nMove it above the line [settings].")
    fixed_options = {}
    if "method" in table:
        fixed_options["method"] = [_resolve_path(name, base_directory) for name in _to_list(table["method"], "method")]
    axes = _get_axes(table)
    for values in product(*axes.values()):
        point = list(zip(axes, values, strict=True))
        options = {key: _resolve_path(value, base_directory) for (key, is_setting), value in point if not is_setting}
        settings = {key: value for (key, is_setting), value in point if is_setting}
        yield validate_model(RunRequest, fixed_options | options | {"settings": settings}, "key")


def _resolve_path(value: object, base_directory: Path) -> object:
    """Resolve the path of a method or weights file against `base_directory`. Other values are unchanged."""
    if isinstance(value, str) and Path(value).suffix in (".py", *WEIGHT_SUFFIXES):
        return str(base_directory / Path(value).expanduser())
    return value
