"""Public functions that prepare datasets, execute runs and sweeps, and delete caches."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cilbench.backbone.aliases import DEFAULT_BACKBONE
from cilbench.data.manifest import Manifest
from cilbench.errors import CilbenchError, validate_model
from cilbench.experiment.cleanup import CacheEntry, delete_caches, list_cache_entries
from cilbench.results.io import DEFAULT_RESULTS_DIRECTORY
from cilbench.results.schema import PAPER_SEED, Result
lazy from cilbench.backbone.weights import resolve_backbone
lazy from cilbench.data.prepare import prepare_dataset
lazy from cilbench.experiment.executor import RunExecutor
lazy from cilbench.experiment.overwrite import OverwritePolicy
lazy from cilbench.experiment.plan import RunRequest, plan_runs, resolve_preprocess
lazy from cilbench.experiment.sweep.grid import read_grid
lazy from cilbench.experiment.sweep.job import ExecutorConfig
lazy from cilbench.experiment.sweep.scheduler import SweepResult, run_sweep
lazy from cilbench.experiment.sweep.slurm import SlurmConfig
lazy from cilbench.runtime.device import Runtime


def prepare(
    name: str,
    path: str | Path | None = None,
    *,
    source: str | None = None,
    features: bool = True,
    backbone: str | Path = DEFAULT_BACKBONE,
    preprocess: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    force: bool = False,
) -> Manifest:
    """Download or import a dataset, store it, cache its frozen features, and return its manifest.

    Args:
        name: A dataset in the catalog, or the name for the images at `path`.
        path: A directory, archive, CSV file or Parquet file to import instead of downloading.
        source: The release of a benchmark to download: "authors" or "original".
        features: Whether to compute the frozen features now.
        backbone: An alias, a timm model name or a weights file.
        preprocess: "paper", "native" or "light". The default depends on the dataset and the backbone.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
        force: Rebuild the dataset from scratch, even if that deletes the only copy of its images.
    """
    manifest = prepare_dataset(name, Path(path) if path else None, source, force)
    if features:
        executor = RunExecutor(Runtime.from_options(device, precision))
        model_card = resolve_backbone(str(backbone))
        executor.fill_cache(manifest, model_card, resolve_preprocess(preprocess, manifest, model_card))
    return manifest


def run(
    method: str | Path | Sequence[str | Path],
    dataset: str | Sequence[str] = (),
    *,
    split: str | None = None,
    seed: int | Sequence[int] = PAPER_SEED,
    backbone: str | Path = DEFAULT_BACKBONE,
    preprocess: str | None = None,
    settings: Mapping[str, object] | None = None,
    shots: int | None = None,
    stages: int | None = None,
    validate: bool = False,
    device: str = "auto",
    precision: str = "auto",
    results: str | Path = DEFAULT_RESULTS_DIRECTORY,
    force: bool = False,
) -> list[Result]:
    """Run every combination of dataset, method and seed, and return one result for each.

    Finished runs are loaded from `results`, and interrupted runs resume from their checkpoints.

    Args:
        method: Registered method names, or paths of Python files.
        dataset: Dataset names. Defaults to every prepared dataset except digits.
        split: The classes per stage, such as "B0Inc20" or "B50Inc10". Defaults to each dataset's split.
        seed: Seeds for the class order and for training.
        backbone: An alias, a timm model name or a weights file.
        preprocess: "paper", "native" or "light". The default depends on the dataset and the backbone.
        settings: Overrides of the methods' settings. Each method receives the keys that it declares.
        shots: The maximum number of training images per class.
        stages: Stop after this number of stages.
        validate: Evaluate on held-out training images instead of the test set.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
        results: The directory of result files.
        force: Ignore existing results and checkpoints, and overwrite them.
    """
    options = {
        "method": method,
        "dataset": dataset,
        "split": split,
        "seed": seed,
        "backbone": backbone,
        "preprocess": preprocess,
        "settings": settings or {},
        "shots": shots,
        "stages": stages,
        "validate": validate,
    }
    request = validate_model(RunRequest, options, "option")
    runtime = Runtime.from_options(device, precision)
    executor = RunExecutor(runtime, Path(results).expanduser(), OverwritePolicy.from_force(force))
    return list(executor.execute_runs(plan_runs(request)))


def sweep(
    grid: str | Path,
    *,
    replace: Mapping[str, object] | None = None,
    dry_run: bool = False,
    gpus: Sequence[int] = (),
    workers: int = 1,
    slurm: str | Mapping[str, object] | None = None,
    device: str = "auto",
    precision: str = "auto",
    results: str | Path = DEFAULT_RESULTS_DIRECTORY,
    force: bool = False,
) -> SweepResult:
    """Execute a grid of runs. A failed run raises no exception; it is listed in the returned `failures`.

    Args:
        grid: The path of a sweep file, or the name of a built-in sweep.
        replace: Values that replace the grid's options, such as `{"seed": [1, 2]}`.
        dry_run: Validate and list the runs without executing them.
        gpus: The indices of the CUDA devices to distribute the runs over.
        workers: The number of worker processes per device.
        slurm: A partition to submit a job array to, or a mapping with `partition` and any of `time`, `memory`,
            `cpus`, `account` and `wait`.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
        results: The directory of result files.
        force: Ignore existing results and checkpoints, and overwrite them.
    """
    if workers < 1:
        raise CilbenchError(f"--workers must be at least 1, got {workers}.")
    if slurm and (gpus or workers > 1):
        raise CilbenchError("--slurm cannot be combined with --gpus or --workers, because Slurm allocates the GPUs.")
    if gpus and device not in ("auto", "cuda"):
        raise CilbenchError(f"--gpus requires --device auto or cuda, got {device}.")
    results_directory, overwrite_policy = Path(results).expanduser().absolute(), OverwritePolicy.from_force(force)
    devices = [f"cuda:{index}" for index in gpus] or [device]
    configs = [ExecutorConfig(name, precision, results_directory, overwrite_policy) for name in devices * workers]
    slurm_options = {"partition": slurm} if isinstance(slurm, str) else slurm
    slurm_config = validate_model(SlurmConfig, slurm_options, "option") if slurm else None
    return run_sweep(read_grid(str(grid), replace or {}), configs, slurm_config, dry_run=dry_run)


def clean(*names: str) -> list[CacheEntry]:
    """Delete caches, and return their entries.

    Args:
        names: Cache names, dataset names, "datasets" or "all". With no names, every entry is returned and
            nothing is deleted.
    """
    return delete_caches(names) if names else list_cache_entries()
