"""Metrics derived from a result. R[t][j] is the accuracy after stage t on the classes of stage j."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from cilbench.errors import make_unknown_name_error
from cilbench.results.schema import Result


def compute_accuracy_matrix(result: Result) -> list[list[float | None]]:
    """Return the lower triangle of R in percent. R[t][j] is None if stage j has no test images."""
    return [
        [100 * correct / total if total else None for correct, total in zip(stage.correct, stage.total, strict=True)]
        for stage in result.stages
    ]


def compute_forgetting(result: Result) -> float | None:
    """Return the mean over j < T of max_{t<T} R[t][j] − R[T][j] (Chaudhry et al. 2018), or None without such a j."""
    histories = _compute_accuracy_histories(result)
    return fmean(max(history[:-1]) - history[-1] for history in histories) if histories else None


def compute_backward_transfer(result: Result) -> float | None:
    """Return the mean over j < T of R[T][j] − R[j][j] (Lopez-Paz and Ranzato 2017), or None without such a j."""
    histories = _compute_accuracy_histories(result)
    return fmean(history[-1] - history[0] for history in histories) if histories else None


def compute_top5_accuracy(result: Result) -> float:
    """Return the top-5 accuracy after the last stage, in percent."""
    return 100 * sum(result.stages[-1].top5) / sum(result.stages[-1].total)


def compute_duration_minutes(result: Result) -> float:
    """Return the wall-clock time of training and evaluation over all stages, in minutes."""
    return sum(stage.learn_seconds + stage.test_seconds for stage in result.stages) / 60


def compute_final_parameter_millions(result: Result) -> float:
    """Return the parameter count of the backbone and the method after the last stage, in millions."""
    return result.stages[-1].parameters / 1e6


def compute_max_trained_parameter_millions(result: Result) -> float:
    """Return the largest number of parameters trained in one stage, in millions."""
    return max(stage.trained_parameters for stage in result.stages) / 1e6


def compute_peak_gigabytes(result: Result) -> float | None:
    """Return the peak memory in GB, or None if it was not measured."""
    return result.peak_memory_bytes / 1e9 if result.peak_memory_bytes else None


def compute_state_megabytes(result: Result) -> float:
    """Return the size of the method's state after the last stage, in MB."""
    return result.stages[-1].kept_bytes / 1e6


def _compute_accuracy_histories(result: Result) -> list[list[float]]:
    """Return R[j..T][j] for each j < T that has test images."""
    stages = result.stages
    task_indices = (index for index in range(len(stages) - 1) if stages[-1].total[index])
    return [[100 * stage.correct[index] / stage.total[index] for stage in stages[index:]] for index in task_indices]


@dataclass(frozen=True)
class Metric:
    """A scalar function of a result. `compute` returns None if the metric is undefined for that result."""

    name: str  # the value of --metric
    symbol: str  # column header
    axis_label: str
    compute: Callable[[Result], float | None]
    higher_is_better: bool = True


METRICS = {
    metric.name: metric
    for metric in (
        Metric("average", "Ā", "Average accuracy (%)", lambda result: result.average),
        Metric("last", "A_T", "Last accuracy (%)", lambda result: result.last),
        Metric("forgetting", "Forgetting", "Forgetting (points)", compute_forgetting, higher_is_better=False),
        Metric("backward-transfer", "BWT", "Backward transfer (points)", compute_backward_transfer),
        Metric("top5", "Top-5", "Top-5 accuracy (%)", compute_top5_accuracy),
        Metric("time", "Minutes", "Time (minutes)", compute_duration_minutes, higher_is_better=False),
        Metric(
            "parameters",
            "Params (M)",
            "Parameters (millions)",
            compute_final_parameter_millions,
            higher_is_better=False,
        ),
        Metric(
            "trained",
            "Trained (M)",
            "Trained parameters per stage (millions)",
            compute_max_trained_parameter_millions,
            higher_is_better=False,
        ),
        Metric("memory", "Peak (GB)", "Peak memory (GB)", compute_peak_gigabytes, higher_is_better=False),
        Metric("kept", "Kept (MB)", "State kept between stages (MB)", compute_state_megabytes, higher_is_better=False),
    )
}


def get_metric(name: str) -> Metric:
    """Look up a metric.

    Args:
        name: A key of `METRICS`, case-insensitive. Underscores and spaces are equivalent to hyphens.
    """
    key = name.lower().replace("_", "-").replace(" ", "-").replace("top-5", "top5")
    if key not in METRICS:
        raise make_unknown_name_error("metric", name, METRICS)
    return METRICS[key]
