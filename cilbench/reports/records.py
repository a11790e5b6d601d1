"""Run groups as flat dictionaries for JSON, CSV and pandas. The keys are documented in docs/reports.md."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from cilbench.reports.aggregation import RunGroup
from cilbench.reports.published import find_comparable_results
from cilbench.results.metrics import METRICS, Metric
from cilbench.results.schema import PAPER_SEED

Record = dict[str, Any]

JSON_ONLY_KEYS = "overrides", "curve", "runs"


def build_record(
    group: RunGroup, metrics: Sequence[Metric], baseline: RunGroup | None, include_published: bool
) -> Record:
    """Build the record of one run group.

    Args:
        group: The runs to summarize.
        metrics: The metrics to include, each with its mean and standard deviation.
        baseline: If set, the paired differences from this group are included.
        include_published: Whether to include the comparable published result and the difference from it.
    """
    spec, first_run = group.spec, group.first_run
    record: Record = {
        "method": spec.method,
        "name": group.name,
        "overrides": first_run.overrides,
        **spec.model_dump(include={"dataset", "split", "backbone", "preprocess", "shots", "stages", "validation"}),
        "partition": first_run.partition,
        "upper_bound": first_run.upper_bound,
        "out_of_date": bool(group.stale_reason),
        "caveat": first_run.caveat,
        "seeds": list(group.seeds),
        "n": len(group.seeds),
    }
    for metric in metrics:
        key, summary = metric.name.replace("-", "_"), group.summarize_metric(metric)
        record |= {key: summary and summary.mean, f"{key}_std": summary and summary.error}
        if baseline and (difference := group.compare_with_baseline(baseline, metric)):
            record |= {"baseline": baseline.name, "paired_seeds": difference.seed_count}
            record |= {f"{key}_difference": difference.mean, f"{key}_difference_ci95": difference.error}
    if include_published and (published := find_comparable_results(group).get(spec.method)):
        record |= {"quoted_source": published.source, "quoted_note": published.note}
        for key in ("average", "last"):
            measured_value = group.get_values_by_seed(METRICS[key])[PAPER_SEED]
            published_value = getattr(published, key)
            record |= {f"quoted_{key}": published_value, f"{key}_minus_quoted": measured_value - published_value}
    return record | {"curve": group.curve, "runs": [run.id for run in group.runs]}


def render_csv(records: Sequence[Record]) -> str:
    """Render `records` as CSV without a final newline. The columns are all their keys except `JSON_ONLY_KEYS`."""
    column_names = dict.fromkeys(key for record in records for key in record if key not in JSON_ONLY_KEYS)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(column_names)
    writer.writerows([_escape_csv_cell(record.get(key)) for key in column_names] for record in records)
    return buffer.getvalue().removesuffix("\n")


def _escape_csv_cell(value: object) -> object:
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # the apostrophe prevents spreadsheets from evaluating the cell as a formula
    return round(value, 4) if isinstance(value, float) else value
