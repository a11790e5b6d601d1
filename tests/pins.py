"""Compute the values in tests/fixtures/pins.json, and update them after a deliberate change.

    python tests/pins.py METHOD...   after raising a method's version, or adding a method
    python tests/pins.py shared      after changing a cache key or a sampler

For a method that has no model in tests/fixtures/format-1, this also writes one. It never replaces a stored model.
"""

import json
import os
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from helpers import get_fast_settings
from safetensors.torch import load_file
from stored_files import (
    CPU_FP32,
    FIXTURES,
    RUN_OPTIONS,
    extract_images,
    get_model_path,
    install_caches,
    learn_last_class,
    predict_scores,
)

import cilbench
from cilbench.data.manifest import load_manifest
from cilbench.data.store import ImageStore
from cilbench.data.transforms import Preprocess, sample_crop_box
from cilbench.experiment.executor import RunExecutor
from cilbench.experiment.plan import RunRequest, plan_runs
from cilbench.features.pipeline import ImagePipeline
from cilbench.kit import AllWeights, ParallelAdapter, ScaleAndShift, Stage, Tuning, VisualPrompts, tune
from cilbench.runtime.device import Runtime

PINS_PATH = FIXTURES.with_name("pins.json")
RUN_VARIANTS = {
    "default": {},
    "seed": {"seed": 7},
    "validation": {"validate": True},
    "shots": {"shots": 2},
    "stages": {"stages": 1},
    "paper": {"preprocess": "paper"},
}


def load_pins():
    return json.loads(PINS_PATH.read_bytes())


def create_runner(method="simplecil", **options):
    [run_plan] = plan_runs(RunRequest(method=method, **RUN_OPTIONS, **options))
    return RunExecutor(Runtime.from_options(**CPU_FP32)).create_runner(run_plan)


def compute_method_pins(method, settings, image_directory):
    [result] = cilbench.run(method, settings=settings, **RUN_OPTIONS, **CPU_FP32)
    model_path = cilbench.export(result, "model.safetensors")
    return {
        "version": result.spec.method_version,
        "default_run_id": create_runner(method).run_plan.spec.id,
        "settings": settings,
        "run_id": result.id,
        "tensor_names": sorted(load_file(model_path)),
        "scores": predict_scores(model_path, image_directory),
    }


def compute_shared_pins(image_directory):
    runners = {name: create_runner(**options) for name, options in RUN_VARIANTS.items()}
    pins = {"backbone_fingerprint": runners["default"].backbone.fingerprint}
    for name, runner in runners.items():
        pins[f"run {name}"] = {
            "id": runner.run_plan.spec.id,
            "class_order": runner.partition.class_order,
            "train": runner.partition.train_indices.tolist(),
            "test": runner.partition.test_indices.tolist(),
        }
    pins["data_fingerprint"] = cilbench.prepare("copy", image_directory, features=False).fingerprint
    cilbench.prepare("unsplit", image_directory / "train", features=False)
    pins["sampled_test_indices"] = np.flatnonzero(ImageStore(load_manifest("unsplit")).is_test).tolist()
    pins["crop_boxes"] = [list(sample_crop_box(400, 300, np.random.default_rng(seed))) for seed in range(6)]
    return pins | compute_cache_keys(runners["default"])


def compute_cache_keys(runner):
    backbone, model_card = runner.backbone, runner.backbone.card
    pipeline = ImagePipeline(model_card.native, backbone.runtime)
    pipelines = {
        "native fp32": pipeline,
        "paper bf16": ImagePipeline(Preprocess.from_paper_protocol(224), Runtime.from_options("cpu", "bf16")),
    }
    keys = {f"features {name}": variant.get_cache(backbone).directory.name for name, variant in pipelines.items()}
    attachments = {
        "adapter": ParallelAdapter(model_card, 4),
        "ssf": ScaleAndShift(model_card),
        "prompts": VisualPrompts(model_card, 2, deep=True),
        "all weights": AllWeights(model_card),
    }
    for name, attachment in attachments.items():
        for parameter in attachment.parameters():  # keys hash the weights, and random initialization varies by CPU
            torch.nn.init.constant_(parameter, 0.5)
        keys[f"features {name}"] = pipeline.get_cache(backbone.with_attachment(attachment)).directory.name
    classes = runner.partition.class_ranges[0]
    with runner.image_provider.open_images(indices := runner.partition.get_train_indices(classes)) as images:
        stage = Stage(0, classes, images, runner.partition.labels[indices], backbone.runtime, 1993, Path("stage"))
        tune(stage, backbone, attachments["adapter"], Tuning(epochs=1))
    [tuned_path] = Path(os.environ["CILBENCH_HOME"]).glob("tuned/*")
    return keys | {"tuned adapter": tuned_path.stem}


def write_model_fixture(method, image_directory):
    [result] = cilbench.run(method, settings=get_fast_settings(method), stages=2, **RUN_OPTIONS, **CPU_FP32)
    model_path = cilbench.export(result, get_model_path(method))
    scores = {
        "exported": predict_scores(model_path, image_directory),
        "after_learn": predict_scores(learn_last_class(model_path, image_directory), image_directory),
    }
    (FIXTURES / "scores" / f"{method}.json").write_text(json.dumps(scores) + "\n")


def save_pins(pins):
    """Write one value per line, so that a diff shows which of them changed."""
    sections = []
    for name, values in sorted(pins.items()):
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
        sections.append(f" {json.dumps(name)}: {{\n{lines}\n }}")
    PINS_PATH.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def update_pins(name):
    with (
        TemporaryDirectory() as directory,
        chdir(directory),
        patch.dict(os.environ, CILBENCH_HOME=f"{directory}/cache"),
    ):
        install_caches()
        image_directory = extract_images(Path(directory, "images"))
        if name == "shared":
            values = compute_shared_pins(image_directory)
        else:
            values = compute_method_pins(name, get_fast_settings(name), image_directory)
            if not get_model_path(name).exists():
                write_model_fixture(name, image_directory)
    save_pins(load_pins() | {name: values})


if __name__ == "__main__":
    torch.set_num_threads(1)
    for argument in sys.argv[1:] or sys.exit(__doc__):
        update_pins(argument)
