"""Sweep scheduling: validates every run first, skips finished runs, and continues after failures."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cilbench.errors import CilbenchError
from cilbench.experiment.plan import DatasetNotPreparedError, RunPlan, RunRequest, plan_runs, resolve_methods
from cilbench.experiment.protocol import PartitionCache
from cilbench.experiment.sweep.job import ExecutorConfig, try_run
from cilbench.experiment.sweep.slurm import SlurmConfig, run_on_slurm
from cilbench.experiment.sweep.workers import run_on_workers
from cilbench.reports.selection import BestSettings, select_best_settings
from cilbench.results.naming import format_row_name
from cilbench.results.schema import Result, SettingValue
from cilbench.runtime.device import resolve_device


@dataclass
class SweepResult:
    """The return value of `cilbench.sweep`.

    Attributes:
        grid: The description of each run, and its state before the sweep: "done", "to do" or "not prepared".
        results: The results of the finished runs.
        failures: The description and the error message of each failed run.
        best: The best settings of each method that was evaluated on validation images.
    """

    grid: list[tuple[str, str]]
    results: list[Result] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)
    best: list[BestSettings] = field(default_factory=list)


def run_sweep(
    requests: Sequence[RunRequest],
    executor_configs: Sequence[ExecutorConfig],
    slurm_config: SlurmConfig | None,
    *,
    dry_run: bool,
) -> SweepResult:
    """Plan and execute a sweep.

    Args:
        requests: The grid points. Duplicate runs are executed once.
        executor_configs: A single config executes in this process; several start one worker process each.
        slurm_config: If set, the runs are submitted as a job array that uses the first executor config.
        dry_run: Validate and estimate only.
    """
    grid_points, unprepared_runs = _plan_requests(requests)
    run_plans = {run_plan.spec.id: run_plan for run_plan, _ in grid_points}
    if unprepared_runs and not dry_run:
        dataset_names = " ".join(dict.fromkeys(unprepared_runs.values()))
        raise CilbenchError(f"The sweep needs datasets that are not prepared.\nRun: cilbench prepare {dataset_names}")

    # A login node may lack the jobs' device, and a GPU context in this process would take memory from a worker.
    first_config, uses_workers = executor_configs[0], len(executor_configs) > 1
    is_remote = slurm_config is not None or (
        uses_workers and {resolve_device(config.device).type for config in executor_configs} != {"cpu"}
    )
    executor = (replace(first_config, device="cpu") if is_remote else first_config).create_executor()
    pending_runs = {
        run_id: run_plan for run_id, run_plan in run_plans.items() if not executor.find_finished_result(run_plan)
    }
    grid = [(str(run_plan), "to do" if run_id in pending_runs else "done") for run_id, run_plan in run_plans.items()]
    grid += [(description, "not prepared") for description in unprepared_runs]
    if run_plans and not is_remote:
        executor.log_estimate(list(run_plans.values()), per_run=False)
    if dry_run:
        return SweepResult(grid)

    if slurm_config and pending_runs:
        error_messages = run_on_slurm(list(pending_runs.values()), first_config, slurm_config)
    elif uses_workers:
        error_messages = run_on_workers(list(pending_runs.values()), executor_configs)
    else:
        error_messages = [try_run(run_plan, executor) for run_plan in pending_runs.values()]

    errors = {run_id: message for run_id, message in zip(pending_runs, error_messages, strict=True) if message}
    results = {
        run_id: result
        for run_id, run_plan in run_plans.items()
        if run_id not in errors and (result := executor.load_result(run_plan))
    }
    failures = [(str(run_plans[run_id]), message) for run_id, message in errors.items()]
    best = select_best_settings(
        (results[run_plan.spec.id], settings) for run_plan, settings in grid_points if run_plan.spec.id in results
    )
    return SweepResult(grid, list(results.values()), failures, best)


def _plan_requests(
    requests: Sequence[RunRequest],
) -> tuple[list[tuple[RunPlan, dict[str, SettingValue]]], dict[str, str]]:
    """Return each plan with the settings that its request specifies, and {run description: unprepared dataset}."""
    partition_cache = PartitionCache()
    grid_points, unprepared_runs = [], {}
    for request in requests:
        try:
            for run_plan in plan_runs(request, partition_cache):
                grid_points.append((run_plan, run_plan.settings.model_dump(include=set(request.settings))))
        except DatasetNotPreparedError as error:
            for method_info, settings in resolve_methods(request):
                row_name = format_row_name(method_info.name, settings)
                unprepared_runs[f"{row_name} on {error.dataset}, seed {request.seed[0]}"] = error.dataset
    return grid_points, unprepared_runs
