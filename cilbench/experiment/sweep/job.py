"""Execution of one run of a sweep, in this process, a worker process or a Slurm task."""

import traceback
from dataclasses import dataclass
from pathlib import Path

from cilbench.errors import format_error
from cilbench.experiment.executor import RunExecutor
from cilbench.experiment.overwrite import OverwritePolicy
from cilbench.experiment.plan import RunPlan, SerializedRun
from cilbench.progress import log_message
from cilbench.runtime.device import Runtime


@dataclass(frozen=True)
class ExecutorConfig:
    """The picklable arguments of a `RunExecutor`. Only `create_executor` accesses the device."""

    device: str
    precision: str
    results_directory: Path
    overwrite_policy: OverwritePolicy

    def create_executor(self) -> RunExecutor:
        runtime = Runtime.from_options(self.device, self.precision)
        return RunExecutor(runtime, self.results_directory, self.overwrite_policy)


def try_run(run: RunPlan | SerializedRun, executor: RunExecutor, *, log_estimate: bool = False) -> str | None:
    """Execute a run, and return its error message, or None on success.

    Args:
        run: The plan, or its serialized form if another process planned it.
        executor: Executes the run and saves its result.
        log_estimate: Log the run's estimated time first.
    """
    try:
        run_plan = run.resolve_plan() if isinstance(run, SerializedRun) else run
        if log_estimate:
            executor.log_estimate([run_plan])
        executor.execute_run(run_plan)
    except Exception as error:  # No exception, including a bug in a method, may abort the sweep.
        if (error_message := format_error(error)) is None:
            log_message(traceback.format_exc())
            error_message = f"{type(error).__name__}: {error}"
        log_message(f"Failed: {error_message}", "red")
        return error_message
    return None
