"""The `report` and `plot` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cilbench import api
from cilbench.api.reports import DEFAULT_TSNE_CLASS_COUNT, PLOT_KINDS
from cilbench.cli.options import DeviceOption, PrecisionOption, ResultsOption, get_stdout_console
from cilbench.reports.report import SUFFIX_BY_FORMAT
from cilbench.results.io import DEFAULT_RESULTS_DIRECTORY
from cilbench.results.metrics import METRICS

EXTRA_METRIC_NAMES = ", ".join(name for name in METRICS if name not in ("average", "last"))

MethodFilterOption = Annotated[list[str] | None, Option(metavar="NAME", help="Include only this method; repeatable.")]
DatasetFilterOption = Annotated[list[str] | None, Option(metavar="NAME", help="Include only this dataset; repeatable.")]
SplitFilterOption = Annotated[list[str] | None, Option(metavar="BmIncn", help="Include only this split; repeatable.")]
BackboneFilterOption = Annotated[
    list[str] | None, Option(metavar="NAME", help="Include only this backbone; repeatable.")
]


def report(
    format: Annotated[
        str | None,
        Option(metavar="NAME", help=f"{', '.join(SUFFIX_BY_FORMAT)}. Default: from the --output extension, or table."),
    ] = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Output file. Default: stdout.")] = None,
    method: MethodFilterOption = None,
    dataset: DatasetFilterOption = None,
    split: SplitFilterOption = None,
    backbone: BackboneFilterOption = None,
    metric: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"Add a metric column; repeatable. One of: {EXTRA_METRIC_NAMES}.")
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="METHOD", help="Add each row's difference from this method, paired by seed.")
    ] = None,
    published: Annotated[
        bool, Option("--published", help="Add published results where the protocol is comparable.")
    ] = False,
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
) -> None:
    """Print tables of average (Ā) and last (A_T) accuracy."""
    result_report = api.report(
        results, method=method or (), dataset=dataset or (), split=split or (), backbone=backbone or (),
        metric=metric or (), baseline=baseline, published=published,
    )  # fmt: skip
    if output:
        result_report.save(output, format)
    elif format in (None, "table"):
        get_stdout_console().print(result_report)
    else:
        print(result_report.render(format))


def plot(
    kind: Annotated[str, Argument(help=f"Plot type: {', '.join(PLOT_KINDS)}.")],
    run: Annotated[
        str | None, Argument(help="Plot only this run: a result file, or a run id from `cilbench list runs`.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="PNG, PDF or SVG file to write. Default: KIND.png.")
    ] = None,
    method: MethodFilterOption = None,
    dataset: DatasetFilterOption = None,
    split: SplitFilterOption = None,
    backbone: BackboneFilterOption = None,
    metric: Annotated[
        str, Option(metavar="NAME", help="For cost and sweep: the metric on the y-axis; see `cilbench report --help`.")
    ] = "last",
    against: Annotated[
        str, Option(metavar="NAME", help="For cost: the metric on the x-axis, such as trained, time or kept.")
    ] = "parameters",
    setting: Annotated[
        str | None, Option(metavar="KEY", help="For sweep: the setting on the x-axis, if several vary.")
    ] = None,
    stage: Annotated[
        int | None, Option(metavar="N", help="For tsne: plot the features after stage N. Default: the last stage.")
    ] = None,
    classes: Annotated[
        int | None,
        Option(metavar="N", help=f"For tsne: plot the first N classes. Default: {DEFAULT_TSNE_CLASS_COUNT}."),
    ] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
) -> None:
    """Plot accuracy by stage, task, cost or setting, or a t-SNE map."""
    output = output or Path(f"{kind}.png")
    api.plot(
        kind, results, output=output, run=run, method=method or (), dataset=dataset or (), split=split or (),
        backbone=backbone or (), metric=metric, against=against, setting=setting, stage=stage, classes=classes,
        device=device, precision=precision,
    )  # fmt: skip
    print(output)
