"""Runs through the CLI and the API: result files, caching, resuming, time estimates and invalid input."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import torch
from helpers import get_counts, get_fast_settings

import cilbench
from cilbench.backbone.vit import Backbone
from cilbench.experiment.checkpoint import CheckpointIndex
from cilbench.experiment.estimate import TimeEstimator
from cilbench.experiment.overwrite import OverwritePolicy
from cilbench.experiment.plan import RunRequest, plan_runs
from cilbench.learning.checkpoint_timer import CheckpointTimer
from cilbench.methods.base import FULL_STEP_COST
from cilbench.methods.registry import METHODS
from cilbench.methods.simplecil import SimpleCIL
from cilbench.runtime.device import Runtime
from cilbench.testing.synthetic import write_synthetic_dataset


def test_prepare_run_report(run_cli, image_directory, vit_file, encoded_keys):
    prepare_output = run_cli("prepare", "toy", "--from", image_directory, "--backbone", vit_file)
    assert prepare_output.exit_code == 0
    assert prepare_output.stdout.startswith("toy: 5 classes, 25")
    assert len(encoded_keys) == 45
    run_output = run_cli(
        "run", "simplecil", "lda", "--split", "b3 inc2", "--seed", 1, "--seed", 2, "--backbone", vit_file
    )
    assert (run_output.exit_code, len(encoded_keys)) == (0, 45)
    assert "Stage 2/2" in run_output.stderr and "Stage" not in run_output.stdout
    lda, simplecil = json.loads(run_cli("report", "--format", "json").stdout)
    assert (lda["method"], simplecil["method"]) == ("lda", "simplecil")
    assert (simplecil["dataset"], simplecil["split"], simplecil["seeds"]) == ("toy", "B3Inc2", [1, 2])
    assert simplecil["last"] == simplecil["curve"][-1] > 80
    assert f"{simplecil['average']:.2f}" in run_output.stdout


def test_feature_cache_is_readable_with_pandas(run_method, cache_directory):
    run_method("simplecil")
    table = pandas.read_parquet(next(cache_directory.glob("features/*")))
    assert (table["image"].nunique(), len(table), len(table["feature"][0])) == (45, 45, 32)


def test_result_is_reused_unless_forced(run_method):
    fp32_result = run_method("simplecil")
    assert run_method("simplecil", precision="bf16") == fp32_result
    forced_result = run_method("simplecil", precision="bf16", force=True)
    assert (forced_result.id, forced_result.environments[0].precision) == (fp32_result.id, "bf16")


@pytest.mark.parametrize(
    ("force_token", "forced_by", "expected"),
    [("", "", True), ("", "a", True), ("a", "a", True), ("a", "b", False), ("a", "", False)],
)
def test_forced_run_resumes_only_its_own_checkpoint(force_token, forced_by, expected):
    index = CheckpointIndex(environments=[], forced_by=forced_by)
    assert OverwritePolicy(force_token).can_resume_checkpoint(index) is expected


def test_force_restarts_and_unforced_run_resumes_interrupted_forced_run(run_method, monkeypatch):
    run_method("simplecil")
    original_learn, stage_indices = SimpleCIL.learn, []

    def learn_or_interrupt(self, stage):
        stage_indices.append(stage.index)
        if len(stage_indices) in (2, 4):
            raise KeyboardInterrupt
        original_learn(self, stage)

    monkeypatch.setattr(SimpleCIL, "learn", learn_or_interrupt)
    monkeypatch.setattr(CheckpointTimer, "is_due", True)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run_method("simplecil", force=True)
    assert run_method("simplecil") == run_method("simplecil")
    assert stage_indices == [0, 1, 0, 1, 1, 2]


def test_run_id_depends_on_every_option_that_affects_results(run_method):
    changes = [{}, {"seed": 1}, {"split": "B0Inc3"}, {"shots": 2}, {"stages": 1}, {"validate": True}]
    changes += [{"preprocess": "paper"}, {"settings": {"shrinkage": 2}}]
    assert len({run_method("lda", **change).id for change in changes}) == len(changes)
    assert run_method("lda", stages=99).id == run_method("lda").id


def test_plans_share_partition_across_methods(synthetic_dataset, vit_file):
    request = RunRequest(method=["simplecil", "lda"], seed=[1, 2], split="B0Inc2", backbone=vit_file)
    partitions = [run_plan.partition for run_plan in plan_runs(request)]
    assert list(map(partitions.index, partitions)) == [0, 1, 0, 1]


def test_estimate_counts_passes_without_reading_weights(synthetic_dataset, vit_file, cache_directory, monkeypatch):
    options = {"split": "B0Inc2", "backbone": vit_file, "settings": {"epochs": 2}}
    run_plans = plan_runs(RunRequest(method=["finetune", "simplecil", "lda"], **options))
    [weights_path] = cache_directory.glob("backbones/*.safetensors")
    weights_path.unlink()
    monkeypatch.setattr(TimeEstimator, "_flops_per_second", run_plans[0].card.flops)  # one forward pass per second
    estimator = TimeEstimator(Runtime.from_options("cpu", "fp32"))
    # finetune trains on 25 images and tests on 8, 16 and 20. simplecil computes 45 features, which lda reuses.
    expected = [FULL_STEP_COST * 2 * 25 + 44, 45, 0]
    assert list(map(estimator.estimate_run_seconds, run_plans)) == pytest.approx(expected)


def test_every_builtin_method_has_positive_estimate(synthetic_dataset, vit_file, monkeypatch):
    monkeypatch.setattr(TimeEstimator, "_flops_per_second", 1)
    for method in METHODS:
        [run_plan] = plan_runs(RunRequest(method=method, backbone=vit_file, settings=get_fast_settings(method)))
        assert TimeEstimator(Runtime.from_options("cpu", "fp32")).estimate_run_seconds(run_plan) > 0, method


def test_interrupted_prepare_keeps_written_shards(image_directory, vit_file, encoded_keys, monkeypatch):
    original_call, recorded_calls = Backbone.__call__, []

    def interrupt_third_batch(*arguments):
        recorded_calls.append(1)
        if len(recorded_calls) == 3:
            raise KeyboardInterrupt
        return original_call(*arguments)

    monkeypatch.setattr(Backbone, "__call__", interrupt_third_batch)
    with pytest.raises(KeyboardInterrupt):
        cilbench.prepare("toy", image_directory, backbone=vit_file, device="cpu")
    encoded_keys.clear()
    cilbench.prepare("toy", image_directory, backbone=vit_file, device="cpu")
    assert len(encoded_keys) == 45 - 32


@pytest.mark.parametrize("corruption", ["truncated", "empty", "bit_flip"])
def test_corrupt_shard_is_recomputed(run_method, cache_directory, corruption, encoded_keys):
    expected = get_counts(run_method("simplecil"))
    shard = max(cache_directory.glob("features/*/*"), key=lambda path: path.stat().st_size)
    shard_keys, content = pandas.read_parquet(shard)["image"].tolist(), bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes({"truncated": content[:500], "empty": b"", "bit_flip": content}[corruption])
    encoded_keys.clear()
    assert get_counts(run_method("simplecil", force=True)) == expected
    assert sorted(encoded_keys) == sorted(shard_keys)


def test_corrupt_checkpoint_and_result_are_recomputed(run_method, cache_directory):
    expected = run_method("drl", settings={"epochs": 1})
    next(cache_directory.glob("checkpoints/*/*.safetensors")).write_bytes(b"corrupt")
    Path(f"results/runs/{expected.id}.json").write_text("{")
    assert get_counts(run_method("drl", settings={"epochs": 1})) == get_counts(expected)


def test_nan_loss_saves_no_result(run_method):
    with pytest.raises(cilbench.CilbenchError, match="NaN"):
        run_method("drl", settings={"lr": 1e30, "epochs": 4})
    assert cilbench.load_results() == []


def test_enospc_is_reported_and_leaves_no_partial_file(run_cli, run_method, cache_directory, vit_file, monkeypatch):
    expected = run_method("simplecil")

    def raise_enospc(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_enospc)
    output = run_cli("run", "simplecil", "--split", "B0Inc2", "--backbone", vit_file, "--force")
    assert output.exit_code == 1 and "No space left" in output.stderr and "CILBENCH_HOME" in output.stderr
    assert cilbench.load_results() == [expected]
    assert list(cache_directory.parent.rglob("*.partial")) == []


def test_training_command_prints_nothing_at_interpreter_shutdown(synthetic_dataset, vit_file):
    arguments = ["run", "drl", "--split", "B0Inc2", "--set", "epochs=1", "--backbone", vit_file, "--device", "cpu"]
    script = "import atexit, os; atexit.register(os.write, 2, b'exiting'); import cilbench.__main__"
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, check=True)
    assert process.stderr.endswith(b"exiting")


def test_run_preserves_caller_rng_state(run_method):
    state = torch.get_rng_state()
    run_method("drl", settings={"epochs": 1})
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simplecl", "Did you mean 'simplecil'"),
        ("drl --dataset tyo", "Did you mean 'toy'"),
        ("drl --dataset cub", "cilbench prepare cub"),
        ("drl --set epoch=3", "Did you mean 'epochs'"),
        ("drl --set epochs=0", "greater than 0"),
        ("drl --set lr=nan", "finite"),
        ("drl --set loss=hinge", "'ce', 'margin-ce' or 'ce+bce'"),
        ("drl --set epochs", "KEY=VALUE"),
        ("l2p --set top=11", "must not exceed pool=10"),
        ("drl --split B6Inc1", "toy has 5 classes"),
        ("drl --shots 0", "shots=0"),
        ("drl --seed -1", "seed"),
        ("drl --device cuda:99", "CUDA GPUs"),
        ("drl --precision fp8", "Unknown precision"),
        ("drl --preprocess papr", "Did you mean 'paper'"),
        ("missing.py", "Method file not found"),
    ],
)
def test_invalid_argument_prints_at_most_two_lines(run_cli, synthetic_dataset, vit_file, arguments, message):
    output = run_cli("run", *arguments.split(), "--backbone", vit_file)
    assert (output.exit_code, output.stdout) == (1, "")
    assert message in output.stderr
    assert len(output.stderr.splitlines()) <= 2


@pytest.mark.parametrize(("arguments", "hint"), [("run drl", "cilbench prepare"), ("report", "cilbench run")])
def test_missing_prerequisite_names_command_to_run(run_cli, arguments, hint):
    output = run_cli(*arguments.split())
    assert (output.exit_code, output.stdout) == (1, "")
    assert hint in output.stderr


def test_list_shows_every_topic_and_method_presets(run_cli, run_method):
    result = run_method("simplecil")
    overview_output, settings_output = run_cli("list"), run_cli("list", "ease")
    assert (overview_output.exit_code, settings_output.exit_code) == (0, 0)
    for name in ("ncptm-cm", "imagenet-a", "in21k", "drl-table3", result.id):
        assert name in overview_output.stdout
    assert "vtab 45" in settings_output.stdout


def test_clean_deletes_caches_and_keeps_user_files(run_cli, run_method, cache_directory):
    result = run_method("aper-adapter", settings={"epochs": 1}, results=cache_directory / "features")
    user_files = [
        cilbench.export(result, cache_directory / "tuned/model.safetensors"),
        cache_directory / f"features/{result.id}.json",
    ]
    user_files.append(cache_directory / "datasets/toy/notes.txt")
    user_files[-1].write_text("user file")
    paths_before = sorted(cache_directory.rglob("*"))
    assert "datasets/toy" in run_cli("clean").stdout
    assert run_cli("clean", "features", "unknown").exit_code == 1
    assert sorted(cache_directory.rglob("*")) == paths_before
    assert run_cli("clean", "all").exit_code == 0
    assert {path for path in cache_directory.rglob("*") if path.is_file() and path.suffix != ".lock"} == set(user_files)


def test_clean_skips_only_copy_of_dataset_unless_named(tmp_path):
    source_directory = write_synthetic_dataset(tmp_path / "source")
    cilbench.prepare("toy", source_directory, features=False)
    source_directory.rename(tmp_path / "moved")
    assert "datasets/toy" not in [entry.name for entry in cilbench.clean("all")]
    assert [entry.name for entry in cilbench.clean("toy")] == ["datasets/toy"]
