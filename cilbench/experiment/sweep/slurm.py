"""Execution of a sweep as a Slurm job array, through submitit."""

import re
import shutil
import subprocess
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from math import ceil
from typing import Any

from pydantic import BaseModel, Field, PositiveInt
lazy import submitit  # an optional dependency
lazy from submitit.core.utils import FailedJobError, pickle_load
lazy from submitit.helpers import DelayedSubmission

from cilbench.errors import CilbenchError
from cilbench.experiment.plan import RunPlan, SerializedRun
from cilbench.experiment.sweep.job import ExecutorConfig, try_run
from cilbench.filesystem import get_cache_directory
from cilbench.progress import format_count, log_message

MAX_TASKS = 1000  # Slurm's default limit on an array's size. Larger sweeps execute several runs per task.
MIN_POLL_SECONDS = 2
MAX_POLL_SECONDS = 60


class SlurmConfig(BaseModel):
    """The resources of each task, and whether the submitting process waits for the array."""

    # The patterns restrict each value to a single token of the batch script.
    partition: str = Field(pattern=r"^[\w.,-]+$")
    time: str = Field(default="12:00:00", pattern=r"^(\d+-)?\d+(:\d+){0,2}$")
    memory: str = Field(default="32G", pattern=r"^\d+([KMGTkmgt][Bb]?)?$")
    cpus: PositiveInt = 8
    account: str | None = Field(default=None, pattern=r"^[\w.@-]+$")
    wait: bool = True

    @property
    def minutes(self) -> int:
        """`time` in minutes, as submitit requires. Slurm's formats are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
        days, _, time_of_day = self.time.rpartition("-")
        fields = [int(field) for field in time_of_day.split(":")]
        hours, minutes, seconds, *_ = [*fields, 0, 0] if days or len(fields) == 3 else [0, *fields, 0]
        return (int(days or 0) * 24 + hours) * 60 + minutes + ceil(seconds / 60)


@dataclass
class _Task:
    serialized_runs: Sequence[SerializedRun]
    executor_config: ExecutorConfig

    def __call__(self) -> list[str | None]:
        executor = self.executor_config.create_executor()
        return [try_run(serialized_run, executor, log_estimate=True) for serialized_run in self.serialized_runs]

    def checkpoint(self) -> Any:
        """submitit's hook for timeout and preemption. The requeued task resumes from the runs' checkpoints."""
        return DelayedSubmission(self)


def run_on_slurm(
    run_plans: Sequence[RunPlan], executor_config: ExecutorConfig, slurm_config: SlurmConfig
) -> list[str | None]:
    """Submit a job array, and return the error message of each run, or None if it has not failed.

    Args:
        run_plans: The runs, which are assigned to tasks round-robin.
        executor_config: The executor of every task.
        slurm_config: The resources. If `wait` is False, this returns immediately after submission.
    """
    serialized_runs = [run_plan.serialize() for run_plan in run_plans]
    task_count = min(len(run_plans), MAX_TASKS)
    tasks = [_Task(serialized_runs[index::task_count], executor_config) for index in range(task_count)]
    jobs = _submit_array(tasks, executor_config.device, slurm_config)
    array_id = jobs[0].job_id.partition("_")[0]
    log_message(
        f"Submitted Slurm job {array_id} with {format_count(task_count, 'task')}; logs are in {jobs[0].paths.folder}"
    )
    error_messages: list[str | None] = [None] * len(run_plans)
    if slurm_config.wait:
        try:
            _wait_for_array(array_id)
        except KeyboardInterrupt:
            subprocess.run(["scancel", array_id], check=False)
            raise
        for index, (task, job) in enumerate(zip(tasks, jobs, strict=True)):
            error_messages[index::task_count] = _read_job_errors(job, len(task.serialized_runs))
    return error_messages


def _submit_array(tasks: list[_Task], device: str, config: SlurmConfig) -> list[Any]:
    if not find_spec("submitit"):
        raise CilbenchError("--slurm requires submitit.\nInstall it with: pip install submitit")
    if not shutil.which("sbatch"):
        raise CilbenchError(
            "--slurm requires sbatch, which is not on PATH.\nRun the sweep on the cluster's login node."
        )
    resources = subprocess.run(["sinfo", "-h", "-p", config.partition, "-o", "%G"], capture_output=True, text=True)
    sbatch_options = {"mem": config.memory.upper().removesuffix("B"), "requeue": True}
    if device != "cpu" and (device != "auto" or "gpu" in resources.stdout):
        sbatch_options["gres"] = "gpu:1"
    executor = submitit.SlurmExecutor(get_cache_directory() / "slurm" / uuid.uuid4().hex, max_num_timeout=20)
    executor.update_parameters(
        job_name="cilbench", partition=config.partition, account=config.account, cpus_per_task=config.cpus,
        time=config.minutes, signal_delay_s=10, additional_parameters=sbatch_options,
    )  # fmt: skip
    try:
        return executor.submit_array(tasks)
    except FailedJobError as error:
        error_message = " ".join(re.findall(r"sbatch: error: (.*)", str(error))) or str(error)
        raise CilbenchError(
            f"Slurm rejected the job: {error_message}\nCheck --slurm, --time, --memory and --cpus."
        ) from error


def _wait_for_array(array_id: str) -> None:
    """Poll squeue. submitit polls sacct, which is unavailable on clusters without accounting."""
    poll_interval: float = MIN_POLL_SECONDS
    while True:
        squeue = subprocess.run(["squeue", "-h", "-j", array_id, "-o", "%i"], capture_output=True, text=True)
        if "Invalid job id" in squeue.stderr or not (squeue.returncode or squeue.stdout.strip()):
            return
        time.sleep(poll_interval)
        poll_interval = min(poll_interval * 1.1, MAX_POLL_SECONDS)


def _read_job_errors(job: Any, run_count: int) -> list[str | None]:
    if job.paths.result_pickle.exists():
        status, error_messages = pickle_load(job.paths.result_pickle)
        if status == "success":
            return error_messages
    return [f"Slurm task {job.job_id} exited without a result; see {job.paths.stderr}"] * run_count
