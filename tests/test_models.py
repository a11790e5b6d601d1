"""The export, predict and learn commands."""

import csv
import json
import shutil
from itertools import batched
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import get_fast_settings, make_png

import cilbench
from cilbench import CilbenchError
from cilbench.methods.registry import METHODS
from cilbench.runtime.serialization import load_tensors, read_metadata, save_tensors

CPU_FP32 = {"device": "cpu", "precision": "fp32"}


def copy_class_directories(class_names, image_directory, output_directory="new"):
    for class_name in class_names:
        shutil.copytree(image_directory / "train" / class_name, Path(output_directory, class_name))
    return Path(output_directory)


def assert_cli_error(output, message):
    assert (output.exit_code, output.stdout) == (1, "")
    assert message in output.stderr


@pytest.fixture
def model_path(run_method):
    return cilbench.export(run_method("simplecil", stages=2), "model.safetensors")


@pytest.mark.parametrize("method", METHODS)
def test_learn_reproduces_state_and_predictions_of_full_run(
    method, run_method, image_directory, vit_file, cache_directory
):
    settings = get_fast_settings(method)
    full_result = run_method(method, settings=settings)
    first_stage_result = run_method(method, settings=settings, stages=1)
    expected_path = cilbench.export(full_result, "expected.safetensors")
    model_path = cilbench.export(first_stage_result.id, "model.safetensors")
    shutil.rmtree(cache_directory)
    stages = list(batched(full_result.class_names, 2, strict=False))
    for index, class_names in enumerate(stages[1:]):
        directory = copy_class_directories(class_names, image_directory, str(index))
        assert cilbench.learn(model_path, directory, backbone=vit_file, **CPU_FP32) == list(class_names)
    assert read_metadata(model_path) == read_metadata(expected_path)  # The metadata includes the state's checksum.
    predictions = cilbench.predict(model_path, image_directory / "test", **CPU_FP32)
    correct_labels = [
        prediction.label for prediction in predictions if prediction.label == Path(prediction.path).parent.name
    ]
    assert [sum(map(correct_labels.count, class_names)) for class_names in stages] == full_result.stages[-1].correct


def test_predict_output_formats(model_path, run_cli, image_directory, cache_directory):
    shards, image_path = sorted(cache_directory.glob("features/*/*")), Path("=1+1.png")
    image_path.write_bytes(make_png(0))
    json_output = run_cli("predict", model_path, image_path, "--top", 9, "--format", "json")
    csv_output = run_cli("predict", model_path, image_path, "--format", "csv")
    table_output = run_cli("predict", model_path, image_path, image_directory / "test/class-0")
    assert [output.exit_code for output in (json_output, csv_output, table_output)] == [0, 0, 0]
    records = json.loads(json_output.stdout)
    assert [(record["path"], record["rank"]) for record in records] == [
        (image_path.name, rank) for rank in (1, 2, 3, 4)
    ]
    scores = [record["score"] for record in records]
    assert scores == sorted(set(scores), reverse=True)
    [row] = csv.DictReader(csv_output.stdout.splitlines())
    assert (row["path"], row["label"]) == ("'=1+1.png", records[0]["label"])
    assert table_output.stdout.count("class-0/") == 4
    assert sorted(cache_directory.glob("features/*/*")) == shards
    image_path.write_bytes(b"corrupt")
    assert_cli_error(run_cli("predict", model_path, image_path), "Cannot read =1+1.png")


def test_learn_rejects_existing_class_and_writes_to_output(model_path, run_cli, image_directory):
    original_content = model_path.read_bytes()
    metadata = json.loads(read_metadata(model_path)["cilbench model"])
    existing_class, [new_class] = metadata["stages"][0][0], metadata["upcoming"]
    directory = copy_class_directories([existing_class, new_class], image_directory)
    assert_cli_error(run_cli("learn", model_path, "--from", directory), f"already has these classes: {existing_class}.")
    shutil.rmtree(directory / existing_class)
    assert run_cli("learn", model_path, "--from", directory, "--output", "extended.safetensors").exit_code == 0
    assert model_path.read_bytes() == original_content
    assert len(cilbench.predict("extended.safetensors", next(directory.rglob("*.png")), top=9)) == 5
    output = run_cli("export", "simplecil", "--output", "extended.safetensors")
    assert_cli_error(output, f"would remove these classes: {new_class}.")


def test_invalid_model_files_are_rejected(model_path, vit_file, image_directory):
    content, (state, metadata) = model_path.read_bytes(), load_tensors(model_path)
    torch.save(state, "pickled.pt")
    Path("truncated").write_bytes(content[:-9])
    Path("bit_flip").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    Path("edited_header").write_bytes(content.replace(b"class-", b"clazz-", 1))
    safetensors.torch.save_file(state, "newer_format", {"cilbench model": '{"format": 2}'})
    overrides_by_file = {
        "method_path": {"method": "untrusted.py"},
        "backbone_path": {"backbone": "x.pt", "weights_fingerprint": "0"},
    }
    for name, overrides in overrides_by_file.items():
        save_tensors(
            Path(name), state, **{key: json.dumps(json.loads(text) | overrides) for key, text in metadata.items()}
        )
    Path("untrusted.py").write_text("raise SystemError")
    expected_messages = {
        "truncated": "corrupt", "bit_flip": "checksum", "edited_header": "checksum",
        "pickled.pt": "not a cilbench model", vit_file: "not a cilbench model", "newer_format": "newer cilbench",
        "missing": "does not exist", "method_path": "Unknown method", "backbone_path": "--backbone",
    }  # fmt: skip
    for path, message in expected_messages.items():
        with pytest.raises(CilbenchError, match=message):
            cilbench.predict(path, image_directory / "test")


def test_export_overwrites_only_models_and_requires_checkpoint(run_method, run_cli):
    result = run_method("simplecil")
    result_path = f"results/runs/{result.id}.json"
    assert_cli_error(run_cli("export", result_path, "--output", result_path), "not a cilbench model")
    assert run_cli("export", result.id[-10:], "--output", "model.safetensors").exit_code == 0
    cilbench.clean("checkpoints")
    assert_cli_error(run_cli("export", result_path, "--output", "model.safetensors"), "again with --force")
    assert run_cli("export", run_method("simplecil", force=True).id, "--output", "model.safetensors").exit_code == 0
