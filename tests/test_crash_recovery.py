"""Recovery of a sweep from SIGKILL at 20 random times."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import get_counts

import cilbench
from cilbench.runtime.serialization import load_tensors, read_metadata

# Saves a checkpoint at every epoch, so that SIGKILL also interrupts checkpoint writes.
SWEEP_SCRIPT = """
import cilbench, cilbench.learning.checkpoint_timer as timer
timer.MIN_INTERVAL_SECONDS = timer.INTERVAL_TO_SAVE_RATIO = 0
cilbench.sweep("grid.toml")
"""


def read_checkpoint_progress(cache_directory):
    """Return {run id: (completed stages, completed epochs of the next stage)}."""
    progress_by_run = {}
    for index_path in cache_directory.glob("checkpoints/*/progress.json"):
        completed_stages = len(json.loads(index_path.read_bytes())["stages"])
        epoch_paths = index_path.parent.glob(f"stage-{completed_stages + 1}/*.safetensors")
        completed_epochs = sum(json.loads(load_tensors(path)[1]["progress"])[0] for path in epoch_paths)
        progress_by_run[index_path.parent.name] = completed_stages, completed_epochs
    return progress_by_run


def get_model_checksums(results):
    return [
        (get_counts(result), read_metadata(cilbench.export(result, f"{result.id}.safetensors"))["checksum"])
        for result in results
    ]


@pytest.mark.crash_recovery
def test_sigkill_loses_no_checkpoint_and_changes_no_result(synthetic_dataset, vit_file, cache_directory):
    grid = f'method = ["drl", "ease", "ncptm-cm"]\nseed = [1, 2, 3, 4, 5, 6, 7]\nbackbone = "{vit_file}"'
    Path("grid.toml").write_text(f'{grid}\nsplit = "B0Inc2"\nsettings = {{ epochs = 8, adapter_epochs = 8 }}')
    expected = get_model_checksums(cilbench.sweep("grid.toml", results="uninterrupted").results)
    rng, previous_progress = random.Random(0), {}
    cilbench.clean("features", "tuned", "checkpoints")
    for _ in range(20):
        with subprocess.Popen([sys.executable, "-c", SWEEP_SCRIPT], stderr=subprocess.PIPE) as process:
            next(line for line in process.stderr if b"% on" in line)  # Wait until it completes a stage.
            time.sleep(rng.uniform(0, 0.25))
            process.kill()
        progress = read_checkpoint_progress(cache_directory)
        assert process.returncode == -9
        assert all(progress[run_id] >= previous for run_id, previous in previous_progress.items())
        previous_progress = progress
    assert len(previous_progress) > 5
    assert get_model_checksums(cilbench.sweep("grid.toml").results) == expected
