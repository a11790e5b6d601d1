"""Published results, and the conditions under which a run is comparable with them."""

import csv
from functools import cache
from importlib.resources import files

from pydantic import BaseModel

from cilbench.reports.aggregation import RunGroup
from cilbench.results.schema import PAPER_SEED


class PublishedResult(BaseModel):
    """A row of published.csv. `average` and `last` are looked up by metric name."""

    method: str
    dataset: str
    split: str
    backbone: str
    average: float
    last: float
    source: str
    note: str


@cache
def load_published_results() -> list[PublishedResult]:
    """Read the published.csv that ships with the package."""
    lines = files(__package__).joinpath("published.csv").read_text(encoding="utf-8").splitlines()
    return [PublishedResult.model_validate(row) for row in csv.DictReader(lines)]


def find_comparable_results(group: RunGroup) -> dict[str, PublishedResult]:
    """Return the published results for the dataset, split and backbone of `group`, by method name.

    Args:
        group: The runs to compare. Nothing is returned unless they are current, include `PAPER_SEED`, and use the
            papers' partition and preprocessing with all training images and stages.
    """
    spec = group.spec
    is_full_run = not (spec.shots or spec.stages or spec.validation)
    has_paper_inputs = group.first_run.partition in ("checksum verified", "counts match") and spec.preprocess == "paper"
    if group.stale_reason or not (is_full_run and has_paper_inputs and PAPER_SEED in group.seeds):
        return {}
    key = spec.dataset, spec.split, spec.backbone
    return {row.method: row for row in load_published_results() if (row.dataset, row.split, row.backbone) == key}
