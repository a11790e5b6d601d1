"""Filtering results, and grouping the runs that differ only in their seed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from statistics import fmean
from typing import NamedTuple

from cilbench.errors import CilbenchError, make_unknown_name_error
from cilbench.reports.statistics import Summary, compute_mean_std, compute_paired_difference
from cilbench.reports.versions import VersionIndex
from cilbench.results.metrics import Metric
from cilbench.results.naming import format_row_name
from cilbench.results.schema import Result, RunSpec, SettingValue


@dataclass(frozen=True)
class ResultFilter:
    """The accepted values of the `RunSpec` fields with the same names. An empty sequence accepts any value."""

    method: Sequence[str] = ()
    dataset: Sequence[str] = ()
    split: Sequence[str] = ()
    backbone: Sequence[str] = ()

    def filter_results(self, results: Sequence[Result]) -> list[Result]:
        """Return the `results` that match every filter. Raises if there are none, or if a value occurs in no result."""
        selected = list(results)
        active_filters = {field.name: values for field in fields(self) if (values := getattr(self, field.name))}
        for key, accepted_values in active_filters.items():
            available_values = sorted({getattr(result.spec, key) for result in results})
            for value in accepted_values:
                if value not in available_values:
                    hint = f"The results contain: {', '.join(available_values)}."
                    raise make_unknown_name_error(key, value, available_values, hint)
            selected = [result for result in selected if getattr(result.spec, key) in accepted_values]
        if not selected:
            options = " ".join(f"--{key} {value}" for key, values in active_filters.items() for value in values)
            raise CilbenchError(f"No result matches all filters: {options}.")
        return selected


class Conditions(NamedTuple):
    """The `RunSpec` fields that all run groups in one table share."""

    backbone: str
    weights_fingerprint: str
    preprocess: str
    preprocess_fingerprint: str
    shots: int | None
    validation: bool

    def __str__(self) -> str:
        parts = [self.backbone, f"{self.preprocess} preprocessing"]
        if self.shots:
            parts.append(f"few-shot: {self.shots} training images per class")
        if self.validation:
            parts.append("evaluated on the validation set")
        return ", ".join(parts)


class Benchmark(NamedTuple):
    """The `RunSpec` fields that identify a table column."""

    dataset: str
    split: str
    stage_limit: int | None

    def __str__(self) -> str:
        suffix = f", stopped after stage {self.stage_limit}" if self.stage_limit else ""
        return f"{self.dataset} {self.split}{suffix}"


@dataclass(frozen=True)
class RunGroup:
    """Runs that differ only in their seed.

    Attributes:
        name: The row name; see `format_row_name`.
        runs: The results, sorted by seed.
        stale_reason: Why the runs are out of date; empty if they are current.
        settings: The settings. Those whose default is their legacy value may be missing, as result files omit them.
    """

    name: str
    runs: list[Result]
    stale_reason: str
    settings: Mapping[str, SettingValue]

    @property
    def first_run(self) -> Result:
        return self.runs[0]

    @property
    def spec(self) -> RunSpec:
        return self.first_run.spec

    @property
    def conditions(self) -> Conditions:
        return _get_conditions(self.spec)

    @property
    def benchmark(self) -> Benchmark:
        return _get_benchmark(self.spec)

    @property
    def seeds(self) -> tuple[int, ...]:
        return tuple(run.spec.seed for run in self.runs)

    @property
    def curve(self) -> list[float]:
        """The accuracy after each stage, averaged over seeds."""
        return [fmean(accuracies) for accuracies in zip(*(run.curve for run in self.runs), strict=True)]

    def get_values_by_seed(self, metric: Metric) -> dict[int, float]:
        """Return the value of `metric` for each seed, omitting the runs for which it is undefined."""
        return {run.spec.seed: value for run in self.runs if (value := metric.compute(run)) is not None}

    def summarize_metric(self, metric: Metric) -> Summary | None:
        """Return the mean and standard deviation of `metric` over seeds, or None if it is undefined for all runs."""
        return compute_mean_std(self.get_values_by_seed(metric).values())

    def compare_with_baseline(self, baseline: RunGroup | None, metric: Metric) -> Summary | None:
        """Return the paired difference in `metric`, or None unless `baseline` was evaluated on the same images."""
        if baseline is None or baseline.spec.data_fingerprint != self.spec.data_fingerprint:
            return None
        return compute_paired_difference(self.get_values_by_seed(metric), baseline.get_values_by_seed(metric))


def group_results(
    results: Iterable[Result], data_fingerprints: Mapping[str, str], installed_versions: Mapping[str, int]
) -> tuple[list[RunGroup], int]:
    """Group results by row name, conditions and benchmark, keeping only the newest version in each group.

    Args:
        results: The results. Of several with the same run id, the most recent is used.
        data_fingerprints: The fingerprint of each prepared dataset, by name.
        installed_versions: The version of each installed method, by name.

    Returns:
        The run groups in table order, and the number of runs superseded by a newer method or dataset version.
    """
    results_by_id = {result.id: result for result in sorted(results, key=lambda result: result.finished)}
    version_index = VersionIndex(list(results_by_id.values()), data_fingerprints, installed_versions)
    candidates_by_key: dict[tuple[str, Conditions, Benchmark], list[Result]] = defaultdict(list)
    for result in results_by_id.values():
        name = format_row_name(version_index.get_display_name(result), result.overrides)
        candidates_by_key[name, _get_conditions(result.spec), _get_benchmark(result.spec)].append(result)
    groups = []
    for (name, _, _), candidates in candidates_by_key.items():
        newest = max(candidates, key=version_index.get_recency_key)
        runs = [run for run in candidates if _get_version_key(run.spec) == _get_version_key(newest.spec)]
        runs.sort(key=lambda run: run.spec.seed)
        settings = newest.spec.settings | newest.overrides
        groups.append(RunGroup(name, runs, version_index.get_stale_reason(newest), settings))
    groups.sort(key=_get_sort_key)
    return groups, len(results_by_id) - sum(len(group.runs) for group in groups)


def _get_conditions(spec: RunSpec) -> Conditions:
    return Conditions(*(getattr(spec, key) for key in Conditions._fields))


def _get_benchmark(spec: RunSpec) -> Benchmark:
    return Benchmark(spec.dataset, spec.split, spec.stages)


def _get_version_key(spec: RunSpec) -> object:
    return spec.data_fingerprint, spec.method_version, spec.settings


def _get_sort_key(group: RunGroup) -> tuple[object, ...]:
    """Numeric settings are compared as numbers, so that the rows of a sweep are in ascending order."""
    overrides = [
        (key, (0, value) if isinstance(value, int | float) else (1, str(value)))
        for key, value in group.first_run.overrides.items()
    ]
    return str(group.conditions), group.first_run.upper_bound, group.spec.method, overrides, str(group.benchmark)
