"""Sweeps on a real Slurm cluster, which `make slurm-check` installs and starts."""

import subprocess
import time
from pathlib import Path

import pytest
from helpers import get_counts

import cilbench

pytestmark = pytest.mark.slurm
SLURM_OPTIONS = {"partition": "debug", "cpus": 1, "memory": "2G", "time": "10", "account": "lab"}

BLOCKING_METHOD_SOURCE = """
import time
from pathlib import Path
from cilbench.methods.drl import DRL

class BlockingMethod(DRL):
    def learn(self, stage):
        if stage.index == 1 and not Path("blocked").exists():
            Path("blocked").touch()
            time.sleep(600)
        super().learn(stage)
"""


def run_slurm_command(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture
def grid_path(synthetic_dataset, vit_file):
    Path("grid.toml").write_text(f'split = "B0Inc2"\nbackbone = "{vit_file}"\nmethod = "drl"\nsettings.epochs = 2')
    yield "grid.toml"
    run_slurm_command("scancel", "--name", "cilbench")


def run_in_process(grid_path, **replace):
    cilbench.clean("features", "tuned", "checkpoints")
    return list(map(get_counts, cilbench.sweep(grid_path, replace=replace, results="in-process").results))


def test_array_matches_in_process_results_and_lists_failures(grid_path):
    replace = {"method": ["drl", "ease"], "settings": {"epochs": 4, "scale": [10, 1e38]}}
    sweep_result = cilbench.sweep(grid_path, replace=replace, slurm=SLURM_OPTIONS)
    assert list(map(get_counts, sweep_result.results)) == run_in_process(grid_path, **replace)
    assert (len(sweep_result.results), ["NaN" in message for _, message in sweep_result.failures]) == (2, [True])


@pytest.mark.parametrize("cause", ["preemption", "timeout"])
def test_requeued_task_resumes_and_finishes(grid_path, cause):
    Path("blocking.py").write_text(BLOCKING_METHOD_SOURCE)
    cilbench.sweep(
        grid_path,
        replace={"method": "blocking.py"},
        slurm=SLURM_OPTIONS | {"wait": False},
    )
    wait_until(Path("blocked").exists)
    task_id = run_slurm_command("squeue", "-h", "--name", "cilbench", "-o", "%i")
    if cause == "preemption":
        run_slurm_command("srun", "--partition", "urgent", "--exclusive", "--mem", "1G", "true")
    else:
        run_slurm_command("scancel", "--signal", "USR2", task_id)  # Slurm sends this before the time limit.
    wait_until(lambda: run_slurm_command("squeue", "-h", "-j", task_id, "-o", "%T") == "PENDING")
    run_slurm_command("scontrol", "update", f"JobId={task_id}", "StartTime=now")  # Skip the 2-minute requeue delay.
    wait_until(cilbench.load_results)
    assert list(map(get_counts, cilbench.load_results())) == run_in_process(grid_path)


def test_rejected_job_reports_sbatch_error(grid_path):
    with pytest.raises(cilbench.CilbenchError, match="invalid partition"):
        cilbench.sweep(grid_path, slurm=SLURM_OPTIONS | {"partition": "missing"})
