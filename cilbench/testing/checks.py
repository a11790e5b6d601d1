"""Checks that a method's scores on synthetic data are invariant to repetition, resuming and batch composition."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from cilbench.data.prepare import prepare_dataset
from cilbench.experiment.cleanup import delete_caches
from cilbench.experiment.executor import RunExecutor
from cilbench.experiment.learner import Learner
from cilbench.experiment.plan import RunPlan, RunRequest, plan_runs
from cilbench.learning.checkpoint_timer import CheckpointTimer
from cilbench.runtime.device import Runtime, preserve_rng_state
from cilbench.testing.synthetic import write_synthetic_backbone, write_synthetic_dataset


def check_method(
    method: str | Path, settings: Mapping[str, object] | None = None, *, device: str = "cpu", precision: str = "fp32"
) -> None:
    """Check that a method is repeatable and resumable, and that an image's scores are independent of its batch.

    The method trains for three stages on a small random ViT. One class has a single training image, and the last
    stage has a single class.

    Args:
        method: A registered name, or the path of a Python file.
        settings: Overrides that keep the check fast, such as `{"epochs": 2}`.
        device: "cpu", "cuda", "cuda:N", "mps" or "auto".
        precision: "fp32", "bf16", "fp16" or "auto".

    Raises:
        AssertionError: If a check fails.
    """
    with create_harness(method, settings or {}, Runtime.from_options(device, precision)) as harness:
        learner = harness.train()
        expected = harness.compute_scores(learner)
        if not torch.equal(harness.compute_scores(harness.train()), expected):
            raise AssertionError(
                f"{method} is not repeatable: two runs with the same seed return different scores. "
                "Sample random numbers from torch or from `stage.reseed()`."
            )
        try:
            resumed_scores = harness.compute_scores(harness.train(interrupted=True))
            torch.testing.assert_close(resumed_scores, expected, rtol=0, atol=0)
        except Exception as error:  # Unsaved state can cause different scores or any exception.
            raise AssertionError(
                f"{method} is not resumable: a resumed run fails or returns different scores. "
                "Store all learned state in parameters and buffers, and create modules in `__init__` or `grow`."
            ) from error
        permutation = np.random.default_rng(0).permutation(len(expected))
        tolerance = (1e-4 if precision == "fp32" else 3e-2) * expected.abs().max()
        for indices in (permutation, permutation[:1], permutation[:3]):
            max_difference = (harness.compute_scores(learner, indices) - expected[indices.tolist()]).abs().max()
            if max_difference > tolerance:
                raise AssertionError(
                    f"{method}'s scores for an image depend on the other images in the batch: "
                    f"the maximum difference is {max_difference:.2g}, and the tolerance is {tolerance:.2g}."
                )


class _SimulatedInterrupt(BaseException):
    pass


class MethodHarness:
    """Trains and evaluates `run_plan` on `runtime`. It deletes caches, so obtain it from `create_harness`."""

    def __init__(self, run_plan: RunPlan, runtime: Runtime) -> None:
        self.run_plan, self.executor = run_plan, RunExecutor(runtime)

    def train(self, *, interrupted: bool = False) -> Learner:
        """Train from scratch, and return the learner.

        Args:
            interrupted: Abort and resume the run after every epoch and every stage.
        """
        delete_caches(["features", "tuned", "checkpoints"])
        if not interrupted:
            return self.executor.create_runner(self.run_plan).execute_stages()[1]

        @contextmanager
        def interrupt_after_save(_: CheckpointTimer) -> Iterator[None]:
            yield
            raise _SimulatedInterrupt

        with (
            patch.object(CheckpointTimer, "is_due", True),
            patch.object(CheckpointTimer, "measure_save", interrupt_after_save),
        ):
            while True:
                with suppress(_SimulatedInterrupt):
                    return self.executor.create_runner(self.run_plan).execute_stages()[1]

    def compute_scores(self, learner: Learner, indices: np.ndarray | slice = slice(None)) -> Tensor:
        """Return scores [image_count, class_count], computed with an empty feature cache.

        Args:
            learner: A learner returned by `train`.
            indices: The test images to evaluate. Defaults to all.
        """
        delete_caches(["features"])
        runner = self.executor.create_runner(self.run_plan)
        with runner.image_provider.open_images(runner.partition.test_indices[indices]) as images:
            return learner.compute_scores(images)


@contextmanager
def create_harness(method: str | Path, settings: Mapping[str, object], runtime: Runtime) -> Iterator[MethodHarness]:
    """Yield a harness on synthetic data. Inside the block, `CILBENCH_HOME` is a temporary directory.

    Args:
        method: A registered name, or the path of a Python file.
        settings: Overrides of the method's settings.
        runtime: The device and precision.
    """
    with (
        TemporaryDirectory() as temporary_directory,
        patch.dict(os.environ, CILBENCH_HOME=str(Path(temporary_directory, "cache"))),
        preserve_rng_state(),
    ):
        prepare_dataset("toy", write_synthetic_dataset(Path(temporary_directory, "images")))
        weights_path = write_synthetic_backbone(Path(temporary_directory, "vit"))
        request = RunRequest(method=method, dataset="toy", split="B0Inc2", backbone=weights_path, settings=settings)
        yield MethodHarness(plan_runs(request)[0], runtime)
