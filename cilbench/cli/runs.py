"""The `prepare`, `run` and `clean` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cilbench import api
from cilbench.backbone.aliases import DEFAULT_BACKBONE
from cilbench.cli.options import (
    BackboneOption,
    DeviceOption,
    ForceOption,
    PrecisionOption,
    PreprocessOption,
    ResultsOption,
    build_table,
    get_stdout_console,
)
from cilbench.data.catalog import list_benchmarks, load_catalog
from cilbench.errors import CilbenchError
from cilbench.filesystem import get_cache_directory
from cilbench.progress import log_message
from cilbench.results.io import DEFAULT_RESULTS_DIRECTORY
from cilbench.results.schema import PAPER_SEED


def prepare(
    names: Annotated[
        list[str],
        Argument(metavar="NAME...", help="Benchmark names, `all` for every benchmark, or a name for a custom dataset."),
    ],
    path: Annotated[
        Path | None,
        Option(
            "--from",
            metavar="PATH",
            help="A directory, or a zip, tar, CSV or Parquet file, to read instead of downloading.",
        ),
    ] = None,
    source: Annotated[
        str | None,
        Option(
            metavar="authors|original",
            help="Download the papers' archive (default), or the original release with an 80/20 partition.",
        ),
    ] = None,
    features: Annotated[bool, Option(help="Cache the frozen features now instead of during the first run.")] = True,
    backbone: BackboneOption = DEFAULT_BACKBONE,
    preprocess: PreprocessOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    force: Annotated[
        bool, Option("--force", help="Download and partition from scratch, even over an only copy.")
    ] = False,
) -> None:
    """Download or import a dataset, and cache its frozen features."""
    if [name.lower() for name in names] == ["all"]:
        names = [name for name in list_benchmarks() if source != "original" or load_catalog()[name].get_archive(source)]
    if path and len(names) > 1:
        raise CilbenchError(f"--from requires exactly one dataset name, got {len(names)}.")
    failed_names = []
    for name in names:
        try:
            print(api.prepare(
                name, path, source=source, features=features, backbone=backbone, preprocess=preprocess,
                device=device, precision=precision, force=force,
            ), flush=True)  # fmt: skip
        except CilbenchError as error:
            if len(names) == 1:
                raise
            log_message(f"Error: {error}", "red")  # a download quota on one host must not block the other datasets
            failed_names.append(name)
    if failed_names:
        raise CilbenchError(f"These datasets were not prepared; see the errors above: {', '.join(failed_names)}.")


def run(
    methods: Annotated[
        list[str],
        Argument(metavar="METHOD...", help="Names from `cilbench list methods`, or Python files of custom methods."),
    ],
    dataset: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Dataset; repeatable. Default: all prepared datasets that the split fits."),
    ] = None,
    split: Annotated[
        str | None,
        Option(metavar="BmIncn", help="m classes in the first stage, then n per stage. Default: the dataset's split."),
    ] = None,
    seed: Annotated[
        list[int] | None,
        Option(metavar="N", help=f"Seed for the class order and training; repeatable. Default: {PAPER_SEED}."),
    ] = None,
    backbone: BackboneOption = DEFAULT_BACKBONE,
    preprocess: PreprocessOption = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override a method setting; repeatable. See `cilbench list METHOD`."),
    ] = None,
    shots: Annotated[
        int | None, Option(metavar="N", help="Train on N images per class, sampled using the seed.")
    ] = None,
    stages: Annotated[int | None, Option(metavar="N", help="Stop after N stages.")] = None,
    validate: Annotated[
        bool, Option("--validate", help="Evaluate on a held-out 20% of the training images, for hyperparameter tuning.")
    ] = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
    force: ForceOption = False,
) -> None:
    """Train and evaluate methods, and print their results.

    Finished runs are skipped, and interrupted runs are resumed.
    """
    run_results = api.run(
        methods, dataset or (), split=split, seed=seed or PAPER_SEED, backbone=backbone, preprocess=preprocess,
        settings=dict(map(_parse_setting, settings or ())), shots=shots, stages=stages, validate=validate,
        device=device, precision=precision, results=results, force=force,
    )  # fmt: skip
    get_stdout_console().print(api.report(run_results))


def clean(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[NAME]...", help="Caches or datasets to delete, or `datasets` or `all`. Default: only list them."
        ),
    ] = None,
) -> None:
    """List or delete caches.

    Results, exported models and source images are never deleted.
    """
    cache_entries = api.clean(*names or ())
    if names:
        print(f"Freed {sum(entry.size for entry in cache_entries) / 1e6:,.1f} MB")
    else:
        rows = [(entry.name, f"{entry.size / 1e6:,.1f} MB", entry.cost) for entry in cache_entries]
        caption = f"Cache directory: {get_cache_directory()}. To delete a cache: cilbench clean NAME"
        get_stdout_console().print(build_table(["Name", "Size", "If deleted"], rows, caption))


def _parse_setting(assignment: str) -> tuple[str, str]:
    key, separator, value = assignment.partition("=")
    if not separator:
        raise CilbenchError(f"--set expects KEY=VALUE, such as epochs=5, got '{assignment}'.")
    return key, value.strip()
