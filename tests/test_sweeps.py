"""Sweeps: grid validation, failure isolation and worker processes."""

import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from helpers import get_counts, make_result

import cilbench
from cilbench.experiment.plan import SerializedRun, resolve_methods
from cilbench.experiment.protocol import StagePartition
from cilbench.experiment.sweep import list_builtin_sweeps
from cilbench.experiment.sweep.grid import read_grid
from cilbench.experiment.sweep.slurm import SlurmConfig
from cilbench.reports.published import load_published_results
from cilbench.reports.selection import select_best_settings

FAILING_METHOD_TEMPLATE = """
import os, sys, time
from cilbench.methods.simplecil import SimpleCIL

class FailingMethod(SimpleCIL):
    def learn(self, stage):
        print("learning")
        {}
"""


@pytest.fixture
def write_grid(synthetic_dataset, vit_file):
    def write_grid(text):
        Path("grid.toml").write_text(f'dataset = "toy"\nsplit = "B0Inc2"\nbackbone = "{vit_file}"\n{text}')
        return "grid.toml"

    return write_grid


def test_sweep_runs_each_point_once_and_reports_best_settings(write_grid, run_cli, encoded_keys):
    path = write_grid('method = ["simplecil", "lda"]\nseed = [1, 2]\nvalidate = true\nsettings.shrinkage = [0.01, 1]')
    output = run_cli("sweep", path, "--dry-run")
    assert (output.exit_code, output.stdout.count("to do")) == (0, 6)
    assert (encoded_keys, cilbench.load_results()) == ([], [])
    output = run_cli("sweep", path)
    assert output.exit_code == 0
    assert "Best of 2 for lda" in output.stdout
    results = cilbench.load_results()
    assert (len(results), len(encoded_keys)) == (6, 25)
    output = run_cli("sweep", path, "--dry-run", "--seed", 2, "--seed", 3)
    assert (output.exit_code, output.stdout.count("done"), output.stdout.count("to do")) == (0, 3, 3)
    assert (run_cli("sweep", path).exit_code, cilbench.load_results()) == (0, results)


def test_in_process_sweep_computes_each_partition_once(write_grid):
    path = write_grid('method = "lda"\nseed = [1, 2]\nsettings.shrinkage = [0.01, 1]')
    with (
        patch.object(StagePartition, "from_spec", wraps=StagePartition.from_spec) as from_spec,
        patch.object(SerializedRun, "resolve_plan") as resolve_plan,
    ):
        assert len(cilbench.sweep(path).results) == 4
    assert (from_spec.call_count, resolve_plan.call_count) == (2, 0)


def test_best_settings_need_validation_results_on_every_dataset():
    def make_trial(lr, dataset, correct, validation=True):
        result = make_result(
            [[correct]], settings={"lr": lr, "preset": dataset}, dataset=dataset, validation=validation
        )
        return result, {"lr": lr}

    runs = [
        make_trial(1, "a", 90),
        make_trial(1, "b", 50),
        make_trial(2, "a", 80),
        make_trial(2, "b", 70),
        make_trial(3, "a", 99),
    ]
    [best] = select_best_settings([*runs, make_trial(1, "a", 100, validation=False)])
    assert (best.settings, best.average, best.candidates) == ({"lr": 2}, 75, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('method = "lda"\nsed = 1', "Did you mean 'seed'"),
        ('methods = ["lda"]', "Did you mean 'method'"),
        ('method = "lda"\n[[grid]]\n[[grid]]\nsettings.shrinkage = [1, -1]', "shrinkage=-1"),
        ('method = "lda"\n[[grid]]\n[[grid]]\ndataset = ["cub", "vtab"]', "cilbench prepare cub vtab"),
        ('method = "lda"\n[[grid]]\n[[grid]]\nsplit = "B9Inc1"', "B9Inc1 needs more classes: toy has 5 classes"),
        ('method = "lda"\nseed = []', "'seed' is empty"),
        ('method = "lda"\n[settings]\nseed = 1', "not a setting"),
        (f'method = "lda"\nseed = {list(range(400))}\nshots = {list(range(1, 400))}', "limit is 100,000"),
        ("seed = 1", "'method' is missing"),
    ],
)
def test_invalid_grid_fails_before_any_run(write_grid, run_cli, text, message):
    output = run_cli("sweep", write_grid(text))
    assert (output.exit_code, cilbench.load_results()) == (1, [])
    assert message in output.stderr


def test_failed_runs_are_listed_and_sweep_continues(write_grid, run_cli):
    Path("broken.py").write_text(FAILING_METHOD_TEMPLATE.format("pass\n    def __init__(*_): 1 / 0"))
    output = run_cli("sweep", write_grid('method = ["broken.py", "drl", "lda"]\nsettings = { lr = 1e30 }'))
    assert (output.exit_code, [result.spec.method for result in cilbench.load_results()]) == (1, ["lda"])
    assert "excluding 1 run with no estimate" in output.stderr
    failure_summary = output.stderr.partition("2 runs of 3 failed:")[2]
    assert "ZeroDivisionError" in failure_summary and "NaN" in failure_summary


def test_workers_match_in_process_results_and_are_replaced_after_crash(write_grid, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # The sweep sets it; this restores the environment afterwards.
    Path("crash.py").write_text(FAILING_METHOD_TEMPLATE.format("os._exit(9)"))
    Path("exits.py").write_text(FAILING_METHOD_TEMPLATE.format("sys.exit(3)"))
    path = write_grid('method = ["crash.py", "exits.py", "drl", "ease"]\nsettings = { epochs = 2 }')
    Path("script.py").write_text("raise RuntimeError('A worker ran the calling script again')")
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__spec__=None, __file__="script.py"))
    actual = cilbench.sweep(path, workers=2)
    cilbench.clean("features", "tuned", "checkpoints")
    expected = cilbench.sweep(path, replace={"method": ["drl", "ease"]}, results="in-process")
    assert [result.spec.method for result in actual.results] == ["drl", "ease"]
    assert list(map(get_counts, actual.results)) == list(map(get_counts, expected.results))
    crash_message, exit_message = (message for _, message in actual.failures)
    assert "terminated abruptly" in crash_message
    assert exit_message == "SystemExit: 3"


@pytest.mark.parametrize(("signal_number", "expected_exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_workers_exit_with_parent_process(write_grid, signal_number, expected_exit_code):
    Path("slow.py").write_text(FAILING_METHOD_TEMPLATE.format("open('started', 'w').close(); time.sleep(600)"))
    command = [sys.executable, "-m", "cilbench", "sweep", write_grid('method = "slow.py"'), "--workers", "2"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("started").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal_number)
        stdout, stderr = process.communicate(timeout=60)  # Returns only after every worker has closed the pipes.
    assert (process.returncode, stdout) == (expected_exit_code, b"")
    assert b"learning" in stderr and b"Traceback" not in stderr


@pytest.mark.parametrize("name", list_builtin_sweeps())
def test_builtin_sweep_has_valid_methods_and_settings(name):
    requests = read_grid(name, {})
    resolved_names = [[method_info.name for method_info, _ in resolve_methods(request)] for request in requests]
    assert resolved_names == [request.method for request in requests]
    assert len(requests) >= 2


def test_table1_sweeps_cover_every_published_row():
    requests = [*read_grid("drl-table1", {}), *read_grid("ncptm-table1", {})]
    grid_rows = {(method, *request.dataset) for request in requests for method in request.method}
    assert grid_rows == {(row.method, row.dataset) for row in load_published_results() if "Table 1" in row.source}


def test_dry_run_lists_runs_on_unprepared_datasets(run_cli):
    output = run_cli("sweep", "drl-table3", "--dry-run")
    assert (output.exit_code, output.stdout.count("not prepared")) == (0, 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpus 98,99", "CUDA GPUs"),
        ("--gpus a", "expects comma-separated GPU indices"),
        ("--workers 0", "at least 1, got 0"),
        ("--gpus 0 --device cpu", "got cpu"),
        ("--slurm debug --workers 2", "cannot be combined"),
        ("--time 5", "require --slurm"),
        ("--slurm a;b", "Bad"),
    ],
)
def test_invalid_option_is_rejected(write_grid, run_cli, options, message):
    output = run_cli("sweep", write_grid('method = "lda"'), *options.split())
    assert (output.exit_code, cilbench.load_results()) == (1, [])
    assert message in output.stderr


@pytest.mark.parametrize(
    ("time", "minutes"), [("90", 90), ("5:30", 6), ("4:00:00", 240), ("2-1", 2940), ("1-0:30", 1470), ("1-1:1:1", 1502)]
)
def test_slurm_time_is_converted_to_minutes(time, minutes):
    assert SlurmConfig(partition="any", time=time).minutes == minutes
