"""The `sweep` command."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cilbench import api
from cilbench.backbone.aliases import WEIGHT_SUFFIXES
from cilbench.cli.options import (
    DeviceOption,
    ForceOption,
    PrecisionOption,
    ResultsOption,
    build_table,
    get_stdout_console,
)
from cilbench.errors import CilbenchError
from cilbench.progress import format_count
from cilbench.results.io import DEFAULT_RESULTS_DIRECTORY

NameListOption = Annotated[list[str] | None, Option(metavar="NAME", help="Override the grid's values; repeatable.")]
IntListOption = Annotated[list[int] | None, Option(metavar="N", help="Override the grid's values; repeatable.")]


def sweep(
    grid: Annotated[
        str, Argument(metavar="FILE|NAME", help="A TOML grid file, or a name from `cilbench list sweeps`.")
    ],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Validate the grid and list its runs without executing them.")
    ] = False,
    dataset: NameListOption = None,
    split: NameListOption = None,
    backbone: NameListOption = None,
    seed: IntListOption = None,
    shots: IntListOption = None,
    stages: IntListOption = None,
    validate: Annotated[
        bool, Option("--validate", help="Evaluate on the validation set, and print the best settings.")
    ] = False,
    gpus: Annotated[str, Option(metavar="0,1", help="Indices of the GPUs to run workers on.")] = "",
    workers: Annotated[int, Option(metavar="N", help="Number of worker processes per device.")] = 1,
    slurm: Annotated[
        str | None, Option(metavar="PARTITION", help="Submit the runs as a job array to this Slurm partition.")
    ] = None,
    time: Annotated[
        str | None,
        Option(metavar="H:MM:SS", help="Slurm time limit per task, after which it is requeued. Default: 12:00:00."),
    ] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Slurm memory per task. Default: 32G.")] = None,
    cpus: Annotated[int | None, Option(metavar="N", help="Slurm CPUs per task. Default: 8.")] = None,
    account: Annotated[str | None, Option(metavar="NAME", help="Slurm account to charge.")] = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Exit after submitting the Slurm job array.")] = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
    force: ForceOption = False,
) -> None:
    """Run a grid of methods, datasets, seeds and settings.

    The runs execute in this process, in workers on one or more GPUs, or on Slurm.
    """
    if not re.fullmatch(r"[\d, ]*", gpus):
        raise CilbenchError(f"--gpus expects comma-separated GPU indices, such as 0,1, got '{gpus}'.")
    backbone = [
        str(Path(name).expanduser().absolute()) if name.endswith(WEIGHT_SUFFIXES) else name for name in backbone or ()
    ]
    grid_overrides = {
        "dataset": dataset, "split": split, "backbone": backbone, "seed": seed, "shots": shots, "stages": stages,
        "validate": validate,
    }  # fmt: skip
    job_options = {"time": time, "memory": memory, "cpus": cpus, "account": account, "wait": False if no_wait else None}
    job_options = {key: value for key, value in job_options.items() if value is not None}
    if job_options and not slurm:
        raise CilbenchError("--time, --memory, --cpus, --account and --no-wait require --slurm PARTITION.")
    sweep_result = api.sweep(
        grid, replace={key: value for key, value in grid_overrides.items() if value}, dry_run=dry_run,
        gpus=[int(index) for index in re.findall(r"\d+", gpus)], workers=workers,
        slurm=slurm and {"partition": slurm, **job_options}, device=device, precision=precision, results=results,
        force=force,
    )  # fmt: skip
    if dry_run:
        get_stdout_console().print(build_table(["Run", "State"], sweep_result.grid))
    if sweep_result.results:
        get_stdout_console().print(api.report(sweep_result.results))
    for best_settings in sweep_result.best:
        print(best_settings)
    if sweep_result.failures:
        summary = f"{format_count(len(sweep_result.failures), 'run')} of {len(sweep_result.grid)} failed:"
        failure_lines = [f"  {run}: {' '.join(message.splitlines())}" for run, message in sweep_result.failures]
        raise CilbenchError("\n".join([summary, *failure_lines]))
