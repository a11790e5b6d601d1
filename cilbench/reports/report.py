"""The `Report` class, which groups results and renders them in each output format."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text
lazy import pandas

from cilbench.errors import CilbenchError, make_unknown_name_error
from cilbench.filesystem import check_output_file, is_stream, write_atomic
from cilbench.reports.aggregation import Conditions, ResultFilter, RunGroup, group_results
from cilbench.reports.markup import render_html_table, render_latex, render_markdown
from cilbench.reports.records import Record, build_record, render_csv
from cilbench.reports.tables import Note, Table, TableBuilder
from cilbench.reports.terminal import render_table
from cilbench.results.metrics import METRICS, get_metric
from cilbench.results.schema import Result
lazy from cilbench.data.sources.csv_index import is_csv_index
lazy from cilbench.reports.html_page import render_page

SUFFIX_BY_FORMAT = {
    "table": ".txt", "markdown": ".md", "latex": ".tex", "csv": ".csv", "json": ".json", "html": ".html",
}  # fmt: skip


class Report:
    """Results aggregated over seeds. `cilbench.report` creates it; printing it shows the tables.

    Args:
        results: The results, before filtering.
        data_fingerprints: The fingerprint of each prepared dataset, by name.
        installed_versions: The version of each installed method, by name.
        result_filter: Selects the results to include.
        metric_names: The metrics to show in addition to Ā and A_T.
        baseline: If set, the name of the row that the other rows are compared with.
        include_published: Whether to add the comparable published results.
    """

    def __init__(
        self,
        results: Sequence[Result],
        data_fingerprints: Mapping[str, str],
        installed_versions: Mapping[str, int],
        result_filter: ResultFilter,
        metric_names: Sequence[str] = (),
        baseline: str | None = None,
        include_published: bool = False,
    ) -> None:
        self.run_groups, self.superseded_count = group_results(
            result_filter.filter_results(results), data_fingerprints, installed_versions
        )
        self.metrics = list(dict.fromkeys([METRICS["average"], METRICS["last"], *map(get_metric, metric_names)]))
        self.baseline, self.include_published = baseline, include_published
        self._method_filter = result_filter.method
        if baseline and baseline not in (row_names := dict.fromkeys(group.name for group in self.run_groups)):
            raise make_unknown_name_error("baseline", baseline, row_names)

    def group_by_conditions(self) -> list[list[RunGroup]]:
        """Return the run groups of each table."""
        groups_by_conditions: dict[Conditions, list[RunGroup]] = {}
        for group in self.run_groups:
            groups_by_conditions.setdefault(group.conditions, []).append(group)
        return list(groups_by_conditions.values())

    def build_tables(self) -> list[Table]:
        """Return one format-independent table for each set of conditions."""
        tables = [
            TableBuilder(groups, self.metrics).build_table(self.baseline, self.include_published, self._method_filter)
            for groups in self.group_by_conditions()
        ]
        if self.superseded_count:
            text = f"Omitted runs, superseded by a newer version of their method or dataset: {self.superseded_count}."
            tables[-1].notes.append(Note(text))
        return tables

    def records(self) -> list[Record]:
        """Return one dictionary per method and benchmark, with the keys of the JSON format."""
        baselines = {
            (group.conditions, group.benchmark): group for group in self.run_groups if group.name == self.baseline
        }
        return [
            build_record(
                group, self.metrics, baselines.get((group.conditions, group.benchmark)), self.include_published
            )
            for group in self.run_groups
        ]

    def to_pandas(self) -> pandas.DataFrame:
        """Return `records()` as a DataFrame."""
        return pandas.DataFrame(self.records())

    def render(self, format: str = "table") -> str:
        """Return the report as a string.

        Args:
            format: "table" (plain text, 80 columns), "markdown", "latex", "csv", "json" or "html".
        """
        match format:
            case "table":
                console = Console(width=80, color_system=None, force_jupyter=False)
                with console.capture() as capture:
                    console.print(self)
                return "\n".join(line.rstrip() for line in capture.get().splitlines())
            case "markdown":
                return "\n\n".join(map(render_markdown, self.build_tables()))
            case "latex":
                return "\n\n".join(map(render_latex, self.build_tables()))
            case "csv":
                return render_csv(self.records())
            case "json":
                return json.dumps(self.records(), indent=1)
            case "html":
                return render_page(self.build_tables(), self.group_by_conditions())
        raise make_unknown_name_error("format", format, SUFFIX_BY_FORMAT)

    def save(self, path: str | Path, format: str | None = None) -> None:
        """Write the report to a file atomically.

        Args:
            path: The output file. It must not be read-only, or an existing input such as a model or a result.
            format: A format that `render` accepts. By default it is inferred from the extension of `path`, with
                "table" for an unknown extension.
        """
        path = Path(path).expanduser()
        _check_report_path(path)
        format_by_suffix = {suffix: name for name, suffix in SUFFIX_BY_FORMAT.items()}
        write_atomic(path, self.render(format or format_by_suffix.get(path.suffix.lower(), "table")) + "\n")

    def __str__(self) -> str:
        return self.render()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        for index, table in enumerate(self.build_tables()):
            if index:
                yield Text("\n")
            yield from render_table(table, options.max_width)

    def _repr_html_(self) -> str:
        return "\n".join(map(render_html_table, self.build_tables()))


def _check_report_path(path: Path) -> None:
    """Reject an existing binary file (model, weights, image, archive), result, method, TOML file or CSV index."""
    check_output_file(path)
    if is_stream(path) or not path.exists():
        return
    with path.open("rb") as file:
        header = file.read(1 << 16)
    is_json_object = header.lstrip().startswith(b"{")  # A JSON report is an array.
    is_source_code = path.resolve().suffix.lower() in (".py", ".toml")
    if b"\0" in header or is_json_object or is_source_code or is_csv_index(header.decode(errors="replace")):
        raise CilbenchError(f"{path} exists and is not a report.\nChoose another path with --output.")
