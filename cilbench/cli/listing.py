"""The `list` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

from rich.table import Table
from typer import Argument

from cilbench.backbone.aliases import BACKBONE_ALIASES, get_alias
from cilbench.cli.options import ResultsOption, build_table, get_stdout_console
from cilbench.data.catalog import DIGITS, load_catalog
from cilbench.data.manifest import load_all_manifests
from cilbench.errors import make_unknown_name_error
from cilbench.experiment.sweep import list_builtin_sweeps
from cilbench.methods.registry import list_methods, resolve_method
from cilbench.results.io import DEFAULT_RESULTS_DIRECTORY, load_results
from cilbench.results.naming import format_row_name, format_setting

RECENT_RUN_COUNT = 10


def list_topics(
    topic: Annotated[
        str | None,
        Argument(help="methods, datasets, backbones, sweeps or runs; or a method name or file, to list its settings."),
    ] = None,
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
) -> None:
    """List methods, settings, datasets, backbones, sweeps and runs."""
    table_builders = {
        "methods": _build_method_table,
        "datasets": _build_dataset_table,
        "backbones": _build_backbone_table,
        "sweeps": _build_sweep_table,
        "runs": lambda: _build_run_table(results, None if topic else RECENT_RUN_COUNT),
    }
    if topic is None:
        tables = [table_builder() for table_builder in table_builders.values()]
    elif topic.lower() in table_builders:
        tables = [table_builders[topic.lower()]()]
    elif topic.lower() in list_methods() or topic.endswith(".py"):
        tables = [_build_setting_table(topic)]
    else:
        raise make_unknown_name_error("topic", topic, [*table_builders, *list_methods()])
    for table in tables:
        get_stdout_console().print(table, "")


def _build_method_table() -> Table:
    rows = [
        (name, f"{entry.display_name} ({entry.paper})" if entry.paper else entry.display_name, entry.description)
        for name, entry in list_methods().items()
    ]
    caption = "To list a method's settings: cilbench list METHOD"
    return build_table(["Method", "Name and paper", "Description"], rows, caption)


def _build_dataset_table() -> Table:
    rows: dict[str, Sequence[object]] = {
        name: (
            name,
            definition.split or "",
            definition.classes or "",
            definition.train or "",
            definition.test or "",
            "built in" if name == DIGITS else "no",
        )
        for name, definition in load_catalog().items()
    }
    for name, manifest in load_all_manifests().items():
        status = f"yes: {manifest.partition}"
        rows[name] = name, manifest.split, len(manifest.classes), manifest.train, manifest.test, status
    return build_table(["Dataset", "Split", "Classes", "Train", "Test", "Prepared"], rows.values())


def _build_backbone_table() -> Table:
    return build_table(["Backbone", "timm name"], BACKBONE_ALIASES.items())


def _build_sweep_table() -> Table:
    """The description of a sweep is the comment on the first line of its file."""
    rows = [
        (name, path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# "))
        for name, path in list_builtin_sweeps().items()
    ]
    return build_table(["Sweep", "Description"], rows)


def _build_run_table(results_directory: Path, row_limit: int | None) -> Table:
    results = sorted(load_results(results_directory), key=lambda result: result.finished)
    rows = []
    for result in results[-row_limit:] if row_limit else results:
        spec = result.spec
        options = {"shots": spec.shots, "stages": spec.stages, "validate": spec.validation}
        overrides = {key: value for key, value in options.items() if value} | result.overrides
        configuration = format_row_name(get_alias(spec.backbone), overrides)
        rows.append((result.id, configuration, f"{result.average:.2f}", f"{result.last:.2f}"))
    caption = "" if results else f"No runs in {results_directory}"
    if len(rows) < len(results):
        caption = f"The latest {len(rows)} of {len(results)} runs. To list all: cilbench list runs"
    table = build_table(["Run", "Options", "Ā", "A_T"], rows, caption)
    table.columns[0].no_wrap = True  # a wrapped run id could not be copied
    return table


def _build_setting_table(method: str) -> Table:
    method_class = resolve_method(method).method_class
    settings_type, rows = method_class.settings_type, []
    for key, field in settings_type.model_fields.items():
        choices = f" ({', '.join(get_args(field.annotation))})" if get_origin(field.annotation) is Literal else ""
        presets = [
            f"{dataset} {format_setting(preset[key])}"
            for dataset, preset in method_class.presets.items()
            if key in preset
        ]
        preset_note = f" Per-dataset defaults: {', '.join(presets)}." if presets else ""
        rows.append((key, format_setting(field.default), f"{settings_type.get_help(key)}{choices}{preset_note}"))
    return build_table(["Setting", "Default", "Description"], rows, "" if rows else f"{method} has no settings")
