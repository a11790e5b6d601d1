"""The `report` and `plot` functions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

lazy from matplotlib.figure import Figure

from cilbench.backbone.aliases import BACKBONE_ALIASES
from cilbench.data.manifest import load_all_manifests
from cilbench.data.splits import Split
from cilbench.errors import CilbenchError, make_unknown_name_error
from cilbench.methods.registry import list_methods, load_registered_method, read_installed_versions
from cilbench.reports.aggregation import ResultFilter, RunGroup
from cilbench.reports.report import Report
from cilbench.results.io import DEFAULT_RESULTS_DIRECTORY, find_result, load_results
from cilbench.results.metrics import get_metric
from cilbench.results.schema import Result
lazy from cilbench.experiment.embeddings import compute_stage_features
lazy from cilbench.experiment.executor import RunExecutor
lazy from cilbench.reports import plots
lazy from cilbench.runtime.device import Runtime

PLOT_KINDS = ("curves", "matrix", "tsne", "cost", "sweep")
DEFAULT_TSNE_CLASS_COUNT = 20

Names = str | Sequence[str]
ResultSource = str | Path | Sequence[Result]


def report(
    results: ResultSource = DEFAULT_RESULTS_DIRECTORY,
    *,
    method: Names = (),
    dataset: Names = (),
    split: Names = (),
    backbone: Names = (),
    metric: Names = (),
    baseline: str | None = None,
    published: bool = False,
) -> Report:
    """Aggregate results over seeds into tables of average (Ā) and last (A_T) accuracy.

    Args:
        results: A results directory, or the results that `run` or `load_results` returned.
        method: Include only these methods. Like the other filters, it takes one name or several.
        dataset: Include only these datasets.
        split: Include only these splits, such as "B0Inc20".
        backbone: Include only these backbones, by alias or timm name.
        metric: Additional columns: "forgetting", "backward-transfer", "top5", "time", "parameters", "trained",
            "memory" or "kept".
        baseline: A row name. Adds the difference of each other row from it, paired by seed.
        published: Add the comparable published results, and the differences from them.

    Returns:
        A report that can be printed, displayed in a notebook, rendered, saved or converted to a DataFrame.

    Raises:
        CilbenchError: There are no matching results, or a name is unknown.
    """
    loaded_results = load_results(results) if isinstance(results, str | Path) else results
    if not loaded_results:
        location = f" in {results}" if isinstance(results, str | Path) else ""
        raise CilbenchError(
            f"No results found{location}.\nCreate results with `cilbench run`, or set their directory with --results."
        )
    result_filter = ResultFilter(
        method=[Path(name).name.lower() for name in _to_list(method)],
        dataset=[name.lower() for name in _to_list(dataset)],
        split=[str(Split.parse(name)) for name in _to_list(split)],
        backbone=[BACKBONE_ALIASES.get(name.lower(), name) for name in _to_list(backbone)],
    )
    data_fingerprints = {name: manifest.fingerprint for name, manifest in load_all_manifests().items()}
    installed_versions = read_installed_versions(result.spec.method for result in loaded_results)
    return Report(
        loaded_results, data_fingerprints, installed_versions, result_filter, _to_list(metric), baseline, published
    )


def plot(
    kind: str,
    results: ResultSource = DEFAULT_RESULTS_DIRECTORY,
    *,
    output: str | Path | None = None,
    run: str | Path | None = None,
    metric: str = "last",
    against: str = "parameters",
    setting: str | None = None,
    stage: int | None = None,
    classes: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    **filters: Names,
) -> Figure:
    """Plot results.

    Args:
        kind: "curves" (accuracy by stage), "matrix" (accuracy by stage and task), "cost" (one metric against another),
            "sweep" (a metric against a setting) or "tsne" (the test features of one run).
        results: A results directory, or the results that `run` or `load_results` returned.
        output: If set, the figure is also written to this PNG, PDF or SVG file.
        run: Plot only this run: a result file, a run id, or a unique prefix or suffix of a run id.
        metric: For "cost" and "sweep", the metric on the y-axis.
        against: For "cost", the metric on the x-axis.
        setting: For "sweep", the setting on the x-axis. Required if several settings vary.
        stage: For "tsne", the stage after which the features are computed, from 1. Defaults to the last stage.
        classes: For "tsne", the number of classes to plot, in class order. Defaults to 20.
        device: For "tsne", the device that computes the features: "auto", "cpu", "mps", "cuda" or "cuda:N".
        precision: For "tsne", the precision of that computation: "auto", "bf16", "fp16" or "fp32".
        **filters: The `method`, `dataset`, `split` and `backbone` filters of `report`.

    Returns:
        The matplotlib figure.
    """
    if kind not in PLOT_KINDS:
        raise make_unknown_name_error("plot", kind, PLOT_KINDS)
    if output:
        plots.get_figure_format(Path(output))  # reject an unsupported extension before any computation
    if run:
        results = [find_result(run, Path(results) if isinstance(results, str | Path) else DEFAULT_RESULTS_DIRECTORY)]
    run_groups = report(results, **filters, baseline=None, published=False).run_groups
    match kind:
        case "curves":
            figure = plots.plot_curves(run_groups)
        case "matrix":
            figure = plots.plot_matrix(run_groups)
        case "cost":
            figure = plots.plot_cost(run_groups, get_metric(metric), get_metric(against))
        case "sweep":
            figure = plots.plot_sweep(_fill_legacy_settings(run_groups), get_metric(metric), setting)
        case _:
            figure = _plot_tsne(run_groups, stage, classes, device, precision)
    if output:
        plots.save_figure(figure, Path(output).expanduser())
    return figure


def _fill_legacy_settings(run_groups: Sequence[RunGroup]) -> list[RunGroup]:
    """Add the settings that result files omit. A method is imported only if a group lacks a key that another sets."""
    registry, filled_groups = list_methods(), []
    for group in run_groups:
        method = group.spec.method
        swept_keys = {key for other in run_groups if other.spec.method == method for key in other.first_run.overrides}
        if method in registry and swept_keys - group.settings.keys():
            legacy_values = load_registered_method(method).method_class.settings_type.get_legacy_values()
            group = replace(group, settings={**legacy_values, **group.settings})
        filled_groups.append(group)
    return filled_groups


def _plot_tsne(
    run_groups: Sequence[RunGroup], stage: int | None, class_count: int | None, device: str, precision: str
) -> Figure:
    group, result = run_groups[0], run_groups[0].first_run
    if len(run_groups) > 1:
        raise CilbenchError(
            f"t-SNE plots one run, but {sum(len(group.runs) for group in run_groups)} runs match.\n"
            f"Specify a run id from `cilbench list runs`, for example: cilbench plot tsne {result.id}"
        )
    stage = len(result.stages) if stage is None else stage
    if not 1 <= stage <= len(result.stages):
        raise CilbenchError(f"--stage must be between 1 and {len(result.stages)} for this run, got {stage}.")
    if class_count is not None and class_count < 1:
        raise CilbenchError(f"--classes must be at least 1, got {class_count}.")
    class_names = result.class_names[: min(result.stages[stage - 1].classes, class_count or DEFAULT_TSNE_CLASS_COUNT)]
    executor = RunExecutor(Runtime.from_options(device, precision))
    features, labels = compute_stage_features(result, stage, len(class_names), executor)
    title = f"{group.name}, {result.spec.dataset} {result.spec.split}, seed {result.spec.seed}, after stage {stage}"
    return plots.plot_tsne(features, labels, class_names, title)


def _to_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
