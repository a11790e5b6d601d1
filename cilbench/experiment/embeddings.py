"""Test image embeddings of a finished run, for `plot tsne`."""

import numpy as np
import torch

from cilbench.experiment.executor import RunExecutor
from cilbench.experiment.plan import SerializedRun
from cilbench.results.schema import Result
from cilbench.runtime.device import preserve_rng_state

MAX_IMAGES = 2000  # More points would overlap in a scatter plot.


def compute_stage_features(
    result: Result, stage: int, class_count: int, executor: RunExecutor
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features [N, D] and labels [N] of up to `MAX_IMAGES` test images.

    Args:
        result: The finished run.
        stage: The one-based stage after which the features are computed. A checkpoint contains only the final
            state, so for an earlier stage a truncated run is trained once and checkpointed.
        class_count: Only images of the first `class_count` classes are included.
        executor: Provides the runtime and the backbone.
    """
    spec = result.spec if stage == len(result.stages) else result.spec.model_copy(update={"stages": stage})
    run_plan = SerializedRun(spec=spec, overrides=result.overrides, method_file=result.method_file).resolve_plan()
    runner = executor.create_runner(run_plan)
    with preserve_rng_state():
        if (learner := runner.load_final_learner()) is None:
            executor.log_estimate([run_plan], include_finished=True)
            _, learner = runner.execute_stages()
    indices = run_plan.partition.get_test_indices(range(class_count))[:MAX_IMAGES]
    with runner.image_provider.open_images(indices) as images, torch.no_grad(), learner.runtime.pin_precision():
        return learner.method.embed(images).flatten(1).float().cpu().numpy(), run_plan.partition.labels[indices]
