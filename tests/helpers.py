"""Factories and utilities shared by the tests."""

from datetime import UTC, datetime, timedelta
from functools import cache
from io import BytesIO
from itertools import count

import numpy as np
from PIL import Image

from cilbench.backbone.aliases import BACKBONE_ALIASES
from cilbench.methods.registry import read_installed_versions, resolve_method
from cilbench.results.io import save_result
from cilbench.results.schema import Result

FAST_SETTINGS = {
    "epochs": 2,
    "batch_size": 10,
    "adapter_epochs": 2,
    "projection": 64,
    "hidden": 16,
    "draws": 8,
    "output": 4,
}
_finish_offsets = count()  # in seconds; each new result is more recent than the previous one


def get_fast_settings(method):
    """Return settings for a short run. A full batch spans two micro-batches, and the last batch is partial."""
    setting_fields = resolve_method(method).method_class.settings_type.model_fields
    return {key: value for key, value in FAST_SETTINGS.items() if key in setting_fields}


@cache
def get_installed_version(method):
    return read_installed_versions([method]).get(method, 1)


def make_result(correct=((90,), (80, 70)), *, total=100, overrides=None, results_directory=None, **changes):
    """Build a `Result` without running a method.

    Args:
        correct: `correct[t][j]` is the number of correct predictions after stage t on the classes of stage j.
        total: The number of test images per stage, or a list with the number for each stage.
        overrides: The non-default settings.
        results_directory: If set, the result is also saved there.
        **changes: Fields of `RunSpec` or `Result` to replace.
    """
    spec = {
        "method": "simplecil", "settings": overrides or {}, "dataset": "cifar100", "data_fingerprint": "d",
        "backbone": BACKBONE_ALIASES["in21k"], "weights_fingerprint": "w", "preprocess": "paper",
        "preprocess_fingerprint": "p", "split": "B0Inc5", "seed": 1993, "shots": None, "stages": None,
        "validation": False,
    }  # fmt: skip
    spec["method_version"] = get_installed_version(changes.get("method", spec["method"]))
    spec |= {key: changes.pop(key) for key in list(changes) if key in spec}
    totals = [total] * len(correct) if isinstance(total, int) else total
    stages = [
        {
            "classes": 5 * len(counts), "correct": counts, "top5": totals[: len(counts)],
            "total": totals[: len(counts)], "learn_seconds": 20, "test_seconds": 10, "trained_parameters": 1_000_000,
            "parameters": 86_000_000, "kept_bytes": 2_000_000,
        }
        for counts in correct
    ]  # fmt: skip
    fields = {
        "spec": spec, "overrides": overrides or {}, "partition": "checksum verified", "upper_bound": False,
        "caveat": "", "class_order": [], "class_names": [], "stages": stages, "peak_memory_bytes": 3 * 10**9,
        "environments": [], "finished": datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=next(_finish_offsets)),
    }  # fmt: skip
    result = Result.model_validate(fields | changes)
    if results_directory:
        save_result(result, results_directory)
    return result


def get_counts(result):
    """Return the (correct, top5, total) lists of each stage."""
    return [(stage.correct, stage.top5, stage.total) for stage in result.stages]


def iter_stage_learners(runner):
    """Train the stages of `runner` in order, and yield the learner after each."""
    learner, partition = runner.create_learner(), runner.partition
    for stage_index, classes in enumerate(partition.class_ranges):
        train_indices = partition.get_train_indices(classes)
        stage_directory = runner.checkpoint.get_stage_directory(stage_index)
        with runner.image_provider.open_images(train_indices) as images:
            learner.train_stage(classes, images, partition.labels[train_indices], stage_directory)
        yield learner


def make_noise_image(seed, image_size=8):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(image_size, image_size, 3), dtype=np.uint8))


def encode_image(image, format="PNG", **options):
    image.save(buffer := BytesIO(), format, **options)
    return buffer.getvalue()


def make_png(seed, image_size=8):
    return encode_image(make_noise_image(seed, image_size))
