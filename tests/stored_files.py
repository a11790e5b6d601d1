"""Access to tests/fixtures/format-1: files written by earlier versions of cilbench."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq

import cilbench
from cilbench.experiment.executor import RunExecutor
from cilbench.experiment.plan import SerializedRun
from cilbench.learning.settings import Schedule
from cilbench.runtime.device import Runtime

FIXTURES = Path(__file__).with_name("fixtures") / "format-1"
CPU_FP32 = {"device": "cpu", "precision": "fp32"}
RUN_OPTIONS = {"dataset": "toy", "split": "B0Inc2", "backbone": FIXTURES / "vit/model.safetensors"}

# Relative to the norm of the scores. Between x86 instruction sets they differ by up to 4e-7, or 2e-6 after training.
INFERENCE_TOLERANCE = 5e-5
TRAINING_TOLERANCE = 2e-4


def install_caches(*names):
    """Copy the stored dataset, the backbone and the caches `names` into $CILBENCH_HOME."""
    for name in ("datasets", "backbones", *names):
        shutil.copytree(FIXTURES / "cache" / name, Path(os.environ["CILBENCH_HOME"], name))


def extract_images(output_directory):
    """Write the stored dataset's images to `output_directory`/{train,test}/CLASS/."""
    [index_path] = FIXTURES.glob("cache/datasets/toy/*.parquet")
    content = index_path.with_suffix(".images").read_bytes()
    for row in pq.read_table(index_path).to_pylist():
        (path := output_directory / row["name"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content[row["offset"] : row["offset"] + row["length"]])
    return output_directory


def get_model_path(method):
    return FIXTURES / "models" / f"{method}.safetensors"


def load_expected_scores(name):
    return json.loads((FIXTURES / "scores" / f"{name}.json").read_bytes())


def load_stored_result(method):
    [result] = (result for result in cilbench.load_results(FIXTURES / "results") if result.spec.method == method)
    return result


def resume_unfinished_run():
    """Execute the stored sweep job. Return its result and the index of each epoch that it trained."""
    run_plan = SerializedRun.model_validate_json((FIXTURES / "unfinished-run.json").read_bytes()).resolve_plan()
    with patch.object(Schedule, "get_learning_rate", autospec=True, side_effect=Schedule.get_learning_rate) as spy:
        result = RunExecutor(Runtime.from_options(**CPU_FP32)).execute_run(run_plan)
    return result, [call.args[1] for call in spy.call_args_list]


def predict_scores(model_path, image_directory, **options):
    """Return {class name: its score for the first test image of each class}."""
    paths = sorted(image_directory.glob("test/*/0.png"))
    scores = {}
    for prediction in cilbench.predict(model_path, paths, top=len(paths), **CPU_FP32, **options):
        scores.setdefault(prediction.label, []).append(float(f"{prediction.score:.7g}"))
    return dict(sorted(scores.items()))


def learn_last_class(model_path, image_directory):
    """Add the class that the stored models have not learned, and return the path of the new model."""
    shutil.copytree(image_directory / "train/class-1", "new/class-1", dirs_exist_ok=True)
    assert cilbench.learn(model_path, "new", output="extended.safetensors", **CPU_FP32) == ["class-1"]
    return Path("extended.safetensors")


def assert_scores_close(actual, expected, tolerance):
    assert list(actual) == list(expected), f"expected classes {list(expected)}, got {list(actual)}"
    actual, expected = np.array(list(actual.values())), np.array(list(expected.values()))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error <= tolerance, f"the scores have a relative error of {error:.2g}; the tolerance is {tolerance:g}"
