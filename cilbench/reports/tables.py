"""Format-independent tables, with one row per method and one column per benchmark and metric."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import ceil
from typing import Literal, NamedTuple

from cilbench.reports.aggregation import Benchmark, RunGroup
from cilbench.reports.published import PublishedResult, find_comparable_results
from cilbench.reports.statistics import Summary
from cilbench.results.metrics import Metric
from cilbench.results.schema import PAPER_SEED

GroupByBenchmark = Mapping[Benchmark, RunGroup]
PublishedByBenchmark = dict[Benchmark, PublishedResult]

PARTITION_NOTES = {
    "checksum verified": "The papers' train/test partition, verified by checksum.",
    "counts match": "The image counts match the papers' train/test partition; the images are not verified by checksum.",
    "other partition": "The train/test partition differs from the papers': not comparable with published results.",
}


@dataclass
class Cell:
    """Unescaped text with its annotations."""

    text: str = ""
    footnote_markers: list[str] = field(default_factory=list)
    rank: int | None = None  # 1 is rendered bold, 2 underlined


@dataclass
class Row:
    """A row name, and its cells ordered by benchmark and then by metric."""

    name: Cell
    cells: list[Cell]
    kind: Literal["measured", "published", "difference"] = "measured"


class Note(NamedTuple):
    """A line below a table: a footnote if `marker` is set, otherwise a general note."""

    text: str
    marker: str = ""


@dataclass
class Table:
    """The input of the terminal, Markdown, LaTeX and HTML renderers."""

    caption: str
    benchmark_headers: list[Cell]
    metric_headers: list[str]  # repeated under each benchmark
    rows: list[Row]
    notes: list[Note]

    def split_by_width(self, max_width: int) -> list[Table]:
        """Distribute the benchmarks evenly over the fewest tables whose cells fit in about `max_width` characters."""
        metric_count, benchmark_count = len(self.metric_headers), len(self.benchmark_headers)
        benchmark_width = sum(
            max(len(cell.text) for row in self.rows for cell in row.cells[metric_index::metric_count]) + 2
            for metric_index in range(metric_count)
        )
        table_count = ceil(benchmark_count / max(1, max_width // benchmark_width))
        benchmarks_per_table = ceil(benchmark_count / table_count)
        tables = []
        for start_index in range(0, benchmark_count, benchmarks_per_table):
            end_index = start_index + benchmarks_per_table
            cell_slice = slice(start_index * metric_count, end_index * metric_count)
            rows = [replace(row, cells=row.cells[cell_slice]) for row in self.rows]
            tables.append(replace(self, benchmark_headers=self.benchmark_headers[start_index:end_index], rows=rows))
        return tables


class TableBuilder:
    """Builds one table.

    Args:
        run_groups: Run groups with equal `conditions`, in row order.
        metrics: The metrics to show for each benchmark.
    """

    def __init__(self, run_groups: Sequence[RunGroup], metrics: Sequence[Metric]) -> None:
        self.run_groups, self.metrics = run_groups, metrics
        self.benchmarks = sorted({group.benchmark for group in run_groups}, key=str)
        self.groups_by_row: dict[str, dict[Benchmark, RunGroup]] = {}
        for group in run_groups:
            self.groups_by_row.setdefault(group.name, {})[group.benchmark] = group
        self.caption_seeds = Counter(group.seeds for group in run_groups).most_common(1)[0][0]
        self.markers_by_footnote: dict[str, str] = {}

    def build_table(self, baseline: str | None, include_published: bool, method_filter: Collection[str]) -> Table:
        """Build the table.

        Args:
            baseline: A row name. If the table has that row, each other row is followed by its difference from it.
            include_published: Whether to add the comparable published results and the differences from them.
            method_filter: The methods whose published results are added. If it is empty, all are added.
        """
        benchmark_headers = [self._build_header(benchmark) for benchmark in self.benchmarks]
        result_rows = {name: self._build_result_row(name, groups) for name, groups in self.groups_by_row.items()}
        self._assign_ranks(result_rows)
        published_by_method = self._collect_published(method_filter) if include_published else {}
        rows = []
        for name, groups in self.groups_by_row.items():
            rows.append(result_rows[name])
            if baseline in self.groups_by_row and name != baseline:
                rows.append(self._build_baseline_row(groups, baseline))
            if (method := next(iter(groups.values())).spec.method) in published_by_method:
                rows.append(self._build_published_difference_row(groups, published_by_method[method]))
        rows += [self._build_published_row(method, published) for method, published in published_by_method.items()]

        notes = [Note(text, marker) for text, marker in self.markers_by_footnote.items()]
        if baseline in self.groups_by_row:
            notes.append(
                Note(f"vs {baseline}: the difference, paired by seed, with a 95% confidence interval if n > 1.")
            )
        if published_by_method:
            notes.append(Note(
                "Published results are taken from the papers, not measured by cilbench. "
                f"vs published: the result at seed {PAPER_SEED} minus the published result."
            ))  # fmt: skip
        elif include_published:
            notes.append(Note(
                f"No published result is comparable: a comparison requires a full run at seed {PAPER_SEED} "
                "with the papers' partition, split, backbone and preprocessing."
            ))  # fmt: skip
        std_suffix = "; mean ± standard deviation" if len(self.caption_seeds) > 1 else ""
        return Table(
            caption=f"{self.run_groups[0].conditions}; {_format_seeds(self.caption_seeds)}{std_suffix}",
            benchmark_headers=benchmark_headers,
            metric_headers=[metric.symbol for metric in self.metrics],
            rows=[row for row in rows if any(cell.text for cell in row.cells)],
            notes=notes,
        )

    def _add_footnotes(self, texts: Iterable[str | None]) -> list[str]:
        """Register each distinct, non-empty text as a footnote, and return the markers."""
        return [
            self.markers_by_footnote.setdefault(text, _format_marker(len(self.markers_by_footnote)))
            for text in dict.fromkeys(texts)
            if text
        ]

    def _build_cells(
        self, available_benchmarks: Collection[Benchmark], build_cell: Callable[[Benchmark, Metric], Cell]
    ) -> list[Cell]:
        return [
            build_cell(benchmark, metric) if benchmark in available_benchmarks else Cell()
            for benchmark, metric in product(self.benchmarks, self.metrics)
        ]

    def _build_header(self, benchmark: Benchmark) -> Cell:
        groups = [group for group in self.run_groups if group.benchmark == benchmark]
        current_groups = [group for group in groups if not group.stale_reason] or groups
        footnotes = [PARTITION_NOTES.get(group.first_run.partition) for group in current_groups]
        return Cell(str(benchmark), self._add_footnotes(footnotes))

    def _build_result_row(self, name: str, groups: GroupByBenchmark) -> Row:
        def build_cell(benchmark: Benchmark, metric: Metric) -> Cell:
            group = groups[benchmark]
            footnotes = [
                f"Different seeds: {_format_seeds(group.seeds)}." if group.seeds != self.caption_seeds else None,
                f"Out of date: {group.stale_reason}. Run it again." if group.stale_reason else None,
            ]
            return Cell(_format_mean_std(group.summarize_metric(metric)), self._add_footnotes(footnotes))

        first_run = next(iter(groups.values())).first_run
        name_footnotes = [
            "Upper bound; excluded from the ranking." if first_run.upper_bound else None,
            f"{first_run.spec.method} {first_run.caveat}." if first_run.caveat else None,
        ]
        return Row(Cell(name, self._add_footnotes(name_footnotes)), self._build_cells(groups, build_cell))

    def _assign_ranks(self, result_rows: Mapping[str, Row]) -> None:
        """Rank the two best means of each column. Means that are equal to two decimals share a rank."""
        for column_index, (benchmark, metric) in enumerate(product(self.benchmarks, self.metrics)):
            means = {
                name: round(summary.mean, 2)
                for name, groups in self.groups_by_row.items()
                if (group := groups.get(benchmark)) and not (group.first_run.upper_bound or group.stale_reason)
                if (summary := group.summarize_metric(metric))
            }
            best_means = sorted(set(means.values()), reverse=metric.higher_is_better)[:2] if len(means) > 1 else []
            for name, mean in means.items():
                result_rows[name].cells[column_index].rank = best_means.index(mean) + 1 if mean in best_means else None

    def _build_baseline_row(self, groups: GroupByBenchmark, baseline: str) -> Row:
        def build_cell(benchmark: Benchmark, metric: Metric) -> Cell:
            difference = groups[benchmark].compare_with_baseline(self.groups_by_row[baseline].get(benchmark), metric)
            if difference is None:
                return Cell()
            mean, half_width, seed_count = difference
            text = _format_signed(mean)
            if half_width is not None:
                text += f" [{_format_signed(mean - half_width)}, {_format_signed(mean + half_width)}]"
            footnote = f"Paired seeds: n = {seed_count}." if seed_count != len(self.caption_seeds) else None
            return Cell(text, self._add_footnotes([footnote]))

        return Row(Cell(f"vs {baseline}"), self._build_cells(groups, build_cell), "difference")

    def _collect_published(self, method_filter: Collection[str]) -> dict[str, PublishedByBenchmark]:
        published_by_method: dict[str, PublishedByBenchmark] = {}
        for group in self.run_groups:
            for method, published_result in find_comparable_results(group).items():
                if not method_filter or method in method_filter:
                    published_by_method.setdefault(method, {})[group.benchmark] = published_result
        return published_by_method

    def _build_published_row(self, method: str, published: PublishedByBenchmark) -> Row:
        def build_cell(benchmark: Benchmark, metric: Metric) -> Cell:
            value, note = getattr(published[benchmark], metric.name, None), published[benchmark].note
            if value is None:
                return Cell()
            return Cell(f"{value:.2f}", self._add_footnotes([f"Published result: {note}." if note else None]))

        source_markers = self._add_footnotes(f"Source: {result.source}." for result in published.values())
        return Row(Cell(f"{method} (published)", source_markers), self._build_cells(published, build_cell), "published")

    def _build_published_difference_row(self, groups: GroupByBenchmark, published: PublishedByBenchmark) -> Row:
        def build_cell(benchmark: Benchmark, metric: Metric) -> Cell:
            group, published_value = groups[benchmark], getattr(published.get(benchmark), metric.name, None)
            if published_value is None or not find_comparable_results(group):
                return Cell()
            return Cell(_format_signed(group.get_values_by_seed(metric)[PAPER_SEED] - published_value))

        return Row(Cell("vs published"), self._build_cells(groups, build_cell), "difference")


def _format_mean_std(summary: Summary | None) -> str:
    if summary is None:
        return ""
    return f"{summary.mean:z.2f}" + ("" if summary.error is None else f" ± {summary.error:.2f}")


def _format_signed(value: float) -> str:
    return f"{value:+z.2f}"


def _format_seeds(seeds: Sequence[int]) -> str:
    seed_list = ", ".join(map(str, seeds if len(seeds) <= 6 else [*seeds[:3], "…", seeds[-1]]))
    return f"n = {len(seeds)} (seed{'s' * (len(seeds) > 1)} {seed_list})"


def _format_marker(index: int) -> str:
    """Return the footnote marker at `index` in the sequence a, …, z, aa, ab, …"""
    return (_format_marker(index // 26 - 1) if index >= 26 else "") + chr(ord("a") + index % 26)
