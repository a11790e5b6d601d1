"""Plots of accuracy against stage, task, cost or a setting. Error bands and bars are one standard deviation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeGuard

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from cilbench.errors import CilbenchError, make_unknown_name_error
from cilbench.reports.aggregation import RunGroup
from cilbench.reports.plots.figure import SUBPLOT_SIZE, LineStyle, assign_line_styles, create_subplots, sanitize_label
from cilbench.results.metrics import Metric, compute_accuracy_matrix
from cilbench.results.naming import format_row_name, format_setting
from cilbench.results.schema import SettingValue

MAX_ANNOTATED_STAGES = 10
LOG_SCALE_RATIO = 30  # the x-axis is logarithmic if max(x) / min(x) exceeds this

Series = dict[SettingValue, RunGroup]  # by the value of the swept setting


def plot_curves(run_groups: Sequence[RunGroup]) -> Figure:
    """Plot accuracy against the number of classes seen, with one subplot per benchmark and one line per run group."""
    groups_by_subplot = _group_by_benchmark(run_groups)
    line_styles = assign_line_styles(map(_format_label, run_groups))
    with _create_group_subplots(groups_by_subplot, line_styles) as (figure, subplots):
        for axes, groups in zip(subplots, groups_by_subplot, strict=True):
            for group in groups:
                class_counts = [stage.classes for stage in group.first_run.stages]
                mean, line_style = np.array(group.curve), line_styles[_format_label(group)]
                axes.plot(class_counts, mean, markevery=max(1, len(class_counts) // 10), **line_style)
                if len(group.runs) > 1:
                    std = np.std([run.curve for run in group.runs], axis=0, ddof=1)
                    axes.fill_between(class_counts, mean - std, mean + std, color=line_style["color"], alpha=0.18, lw=0)
            axes.set(xlabel="Classes seen", ylabel="Accuracy (%)")
            axes.xaxis.set_major_locator(_make_integer_locator())
            axes.grid()
    return figure


def plot_matrix(run_groups: Sequence[RunGroup]) -> Figure:
    """Plot the accuracy matrix R[t][j], averaged over seeds, as one heatmap per run group."""
    matrices = [_compute_mean_matrix(group) for group in run_groups]
    color_minimum = min(90, 10 * (min(matrix.min() for matrix in matrices) // 10))
    with _create_group_subplots([[group] for group in run_groups], None, (SUBPLOT_SIZE[0], 3.1)) as (figure, subplots):
        for axes, matrix in zip(subplots, matrices, strict=True):
            edges = np.arange(len(matrix) + 1) + 0.5
            mesh = axes.pcolormesh(edges, edges, matrix, cmap="cividis", vmin=color_minimum, vmax=100)
            if len(matrix) <= MAX_ANNOTATED_STAGES:
                for (stage_index, task_index), accuracy in np.ma.ndenumerate(matrix):
                    text_color = "black" if accuracy > color_minimum + 0.55 * (100 - color_minimum) else "white"
                    position = task_index + 1, stage_index + 1
                    axes.text(*position, f"{accuracy:.0f}", ha="center", va="center", color=text_color, size=7)
            axes.set(xlabel="Classes of stage", ylabel="After stage", ylim=(edges[-1], edges[0]), aspect="equal")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(_make_integer_locator())
        figure.colorbar(mesh, ax=subplots, label="Accuracy (%)", shrink=0.8, aspect=25)
    return figure


def plot_cost(run_groups: Sequence[RunGroup], metric: Metric, cost_metric: Metric) -> Figure:
    """Plot one metric against another, with one subplot per benchmark.

    Args:
        run_groups: One point each. A group for which either metric is undefined is skipped.
        metric: The y-axis.
        cost_metric: The x-axis.
    """
    groups_by_subplot = _group_by_benchmark(run_groups)
    line_styles = assign_line_styles(map(_format_label, run_groups), linestyle="", markersize=6)
    with _create_group_subplots(groups_by_subplot, line_styles) as (figure, subplots):
        for axes, groups in zip(subplots, groups_by_subplot, strict=True):
            x_values = []
            for group in groups:
                if (x := group.summarize_metric(cost_metric)) and (y := group.summarize_metric(metric)):
                    axes.errorbar(x.mean, y.mean, y.error, x.error, elinewidth=0.8, **line_styles[_format_label(group)])
                    x_values.append(x.mean)
            _configure_axes(axes, cost_metric.axis_label, metric.axis_label, x_values)
            axes.margins(0.1)
    return figure


def plot_sweep(run_groups: Sequence[RunGroup], metric: Metric, setting: str | None) -> Figure:
    """Plot a metric against a setting, with one subplot per benchmark.

    Args:
        run_groups: One point each. A line connects the groups that have the same method and other settings.
        metric: The y-axis.
        setting: The key of the setting on the x-axis. It may be None if only one setting varies.
    """
    key = _find_swept_setting(run_groups, setting)
    groups_by_subplot = [
        [group for group in groups if key in group.settings]
        for groups in _group_by_benchmark(run_groups)
        if _group_series(groups, key)
    ]
    series_by_subplot = [_group_series(groups, key) for groups in groups_by_subplot]
    line_styles = assign_line_styles(name for series_by_name in series_by_subplot for name in series_by_name)
    with _create_group_subplots(groups_by_subplot, line_styles) as (figure, subplots):
        for axes, series_by_name in zip(subplots, series_by_subplot, strict=True):
            numeric_values = [
                float(value) for series in series_by_name.values() for value in series if _is_number(value)
            ]
            for name, series in series_by_name.items():
                _plot_series(axes, series, metric, line_styles[name], is_numeric=bool(numeric_values))
            _configure_axes(axes, key, metric.axis_label, numeric_values)
    return figure


def _plot_series(axes: Axes, series: Series, metric: Metric, line_style: LineStyle, is_numeric: bool) -> None:
    summaries = {value: summary for value, group in series.items() if (summary := group.summarize_metric(metric))}
    x_values: list[Any] = sorted(summaries, key=lambda value: value if _is_number(value) else 0)
    means, errors = [summaries[value].mean for value in x_values], [summaries[value].error or 0 for value in x_values]
    if not is_numeric:
        x_values = [sanitize_label(format_setting(value)) for value in x_values]
        line_style = line_style | {"linestyle": ""}
    axes.errorbar(x_values, means, errors, elinewidth=0.8, **line_style)


def _is_number(value: SettingValue) -> TypeGuard[float]:
    return type(value) in (int, float)


def _group_series(run_groups: Sequence[RunGroup], key: str) -> dict[str, Series]:
    """Return the series in which the setting `key` has at least two values, by legend label."""
    series_by_name: dict[str, Series] = defaultdict(dict)
    for group in run_groups:
        if key in group.settings:
            other_overrides = {name: value for name, value in group.first_run.overrides.items() if name != key}
            series_by_name[format_row_name(group.spec.method, other_overrides)][group.settings[key]] = group
    return {name: series for name, series in series_by_name.items() if len(series) > 1}


def _find_swept_setting(run_groups: Sequence[RunGroup], setting: str | None) -> str:
    groups_by_subplot = _group_by_benchmark(run_groups)
    overridden_keys = sorted({key for group in run_groups for key in group.first_run.overrides})
    swept_keys = [key for key in overridden_keys if any(_group_series(groups, key) for groups in groups_by_subplot)]
    if not swept_keys:
        raise CilbenchError("No setting varies among these results.\nRun a grid of settings with `cilbench sweep`.")
    if setting is None and len(swept_keys) > 1:
        raise CilbenchError(f"Several settings vary: {', '.join(swept_keys)}.\nSelect one with --setting.")
    if (key := (setting or swept_keys[0]).replace("-", "_")) not in swept_keys:
        raise make_unknown_name_error("swept setting", key, swept_keys)
    return key


def _group_by_benchmark(run_groups: Sequence[RunGroup]) -> list[list[RunGroup]]:
    groups_by_key: dict[object, list[RunGroup]] = defaultdict(list)
    for group in sorted(run_groups, key=lambda group: (str(group.conditions), str(group.benchmark))):
        groups_by_key[group.conditions, group.benchmark].append(group)
    return list(groups_by_key.values())


def _format_label(group: RunGroup) -> str:
    return group.name + " (upper bound)" * group.first_run.upper_bound + " (out of date)" * bool(group.stale_reason)


def _create_group_subplots(
    groups_by_subplot: Sequence[Sequence[RunGroup]],
    legend: Mapping[str, LineStyle] | None,
    subplot_size: tuple[float, float] = SUBPLOT_SIZE,
) -> AbstractContextManager[tuple[Figure, list[Axes]]]:
    """Conditions that all subplots share become the caption. If `legend` is None, each title names its method."""
    has_shared_conditions = len({groups[0].conditions for groups in groups_by_subplot}) == 1

    def format_title(groups: Sequence[RunGroup]) -> str:
        seed_counts = sorted({len(group.seeds) for group in groups})
        parts = [
            _format_label(groups[0]) if legend is None else "",
            str(groups[0].benchmark),
            "" if has_shared_conditions else str(groups[0].conditions),
            f"n={seed_counts[0]}" + (f"–{seed_counts[-1]}" if len(seed_counts) > 1 else ""),  # no spaces: must not wrap
        ]
        return ", ".join(filter(None, parts))

    caption = str(groups_by_subplot[0][0].conditions) if has_shared_conditions else ""
    return create_subplots([format_title(groups) for groups in groups_by_subplot], caption, legend, subplot_size)


def _configure_axes(axes: Axes, x_label: str, y_label: str, x_values: Sequence[float]) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid()
    if x_values and min(x_values) > 0 and max(x_values) > LOG_SCALE_RATIO * min(x_values):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")  # the default formatter requires mathtext, which RC_PARAMS disables
        axes.xaxis.set_minor_locator(NullLocator())


def _make_integer_locator() -> MaxNLocator:
    return MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def _compute_mean_matrix(group: RunGroup) -> np.ma.MaskedArray:
    """Return R averaged over seeds, [T, T], with undefined elements masked."""
    stage_count = len(group.first_run.stages)
    matrices = [[row + [None] * (stage_count - len(row)) for row in compute_accuracy_matrix(run)] for run in group.runs]
    return np.ma.masked_invalid(np.array(matrices, dtype=float)).mean(0)
