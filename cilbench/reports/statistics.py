"""Summary statistics over seeds."""

from collections.abc import Collection, Mapping
from statistics import fmean, stdev
from typing import NamedTuple

lazy from scipy.special import stdtrit


class Summary(NamedTuple):
    """A mean and its error: a standard deviation, or the half-width of a confidence interval."""

    mean: float
    error: float | None  # None if seed_count is 1
    seed_count: int


def compute_mean_std(values: Collection[float]) -> Summary | None:
    """Return the mean and the sample standard deviation of `values`, or None if there are no values."""
    return Summary(fmean(values), stdev(values) if len(values) > 1 else None, len(values)) if values else None


def compute_paired_difference(values: Mapping[int, float], baseline_values: Mapping[int, float]) -> Summary | None:
    """Summarize `values[seed] - baseline_values[seed]` over the common seeds.

    Args:
        values: The metric of the compared method, by seed.
        baseline_values: The metric of the baseline, by seed.

    Returns:
        The mean and the half-width of Student's 95% confidence interval, or None if there is no common seed.
    """
    summary = compute_mean_std([values[seed] - baseline_values[seed] for seed in values if seed in baseline_values])
    if summary is None or summary.error is None:
        return summary
    t_quantile = float(stdtrit(summary.seed_count - 1, 0.975))
    return summary._replace(error=t_quantile * summary.error / summary.seed_count**0.5)
