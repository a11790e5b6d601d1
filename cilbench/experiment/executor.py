"""Execution of runs on one device: skips finished runs, estimates the remaining time and shares backbones."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cilbench.backbone.card import ModelCard
from cilbench.backbone.vit import Backbone
from cilbench.data.manifest import Manifest
from cilbench.data.store import ImageStore
from cilbench.data.transforms import Preprocess
from cilbench.experiment.estimate import TimeEstimator, format_estimate
from cilbench.experiment.overwrite import REUSE_ALL, OverwritePolicy
from cilbench.experiment.plan import RunPlan
from cilbench.experiment.protocol import ImageProvider
from cilbench.experiment.runner import Runner
from cilbench.features.pipeline import ImagePipeline
from cilbench.filesystem import acquire_lock, require_writable
from cilbench.progress import format_count, log_message
from cilbench.results.io import DEFAULT_RESULTS_DIRECTORY, CorruptResultError, get_result_path, load_result, save_result
from cilbench.results.schema import Result
from cilbench.runtime.device import Runtime, preserve_rng_state


class RunExecutor:
    """Executes runs sequentially in this process.

    Args:
        runtime: The device and precision.
        results_directory: The directory of result files.
        overwrite_policy: Determines which stored results and checkpoints are reused.
    """

    def __init__(
        self,
        runtime: Runtime,
        results_directory: Path = DEFAULT_RESULTS_DIRECTORY,
        overwrite_policy: OverwritePolicy = REUSE_ALL,
    ) -> None:
        self.runtime, self.results_directory, self.overwrite_policy = runtime, results_directory, overwrite_policy
        self._backbones: dict[str, Backbone] = {}

    def execute_runs(self, run_plans: Sequence[RunPlan]) -> Iterator[Result]:
        """Log the time estimate for `run_plans`, and return an iterator that executes them in order."""
        self.log_estimate(run_plans)
        return map(self.execute_run, run_plans)

    def execute_run(self, run_plan: RunPlan) -> Result:
        """Return the result of `run_plan`. Unless the run is finished, execute it and save the result."""
        with acquire_lock("run", run_plan.spec.id, description=f"running {run_plan}"):
            if result := self.find_finished_result(run_plan):
                return result
            require_writable(self.results_directory, "--results")
            log_message(str(run_plan), "bold")
            with preserve_rng_state():
                result, _ = self.create_runner(run_plan).execute_stages(self.overwrite_policy)
            save_result(result, self.results_directory)
            return result

    def log_estimate(
        self, run_plans: Sequence[RunPlan], *, per_run: bool = True, include_finished: bool = False
    ) -> None:
        """Log the estimated time of the unfinished runs.

        Args:
            run_plans: The runs, in execution order.
            per_run: Also log one line per run, if there are several.
            include_finished: Estimate runs that already have a result, too.
        """
        estimator = TimeEstimator(self.runtime)
        estimates = {
            index: estimator.estimate_run_seconds(run_plan)
            for index, run_plan in enumerate(run_plans)
            if include_finished or not self.find_finished_result(run_plan)
        }
        total_seconds = sum(seconds or 0 for seconds in estimates.values())
        summary = format_count(len(run_plans), "run")
        if finished_count := len(run_plans) - len(estimates):
            summary += f" ({finished_count} done)"
        summary += f" on {self.runtime.device} in {self.runtime.precision}: {format_estimate(total_seconds)}"
        if total_seconds >= 60:
            summary += ", or less with checkpoints and shared caches"
        if unknown_count := list(estimates.values()).count(None):
            summary += f", excluding {format_count(unknown_count, 'run')} with no estimate"
        log_message(summary)
        if per_run and len(run_plans) > 1:
            for index, run_plan in enumerate(run_plans):
                log_message(f"  {run_plan}: {format_estimate(estimates[index]) if index in estimates else 'done'}")

    def load_result(self, run_plan: RunPlan) -> Result | None:
        """Return the stored result of `run_plan`, or None if it is missing or corrupt."""
        try:
            return load_result(get_result_path(run_plan.spec.id, self.results_directory))
        except FileNotFoundError, NotADirectoryError, CorruptResultError:
            return None

    def find_finished_result(self, run_plan: RunPlan) -> Result | None:
        """Return the stored result of `run_plan` if the overwrite policy allows reusing it, else None."""
        result = self.load_result(run_plan)
        return result if result and self.overwrite_policy.can_reuse_result(result) else None

    def create_runner(self, run_plan: RunPlan) -> Runner:
        """Return a runner for `run_plan` that shares its backbone with this executor's other runs."""
        pipeline = ImagePipeline(run_plan.preprocess, self.runtime)
        return Runner(run_plan, self._get_backbone(run_plan.card), pipeline)

    def fill_cache(self, manifest: Manifest, model_card: ModelCard, preprocess: Preprocess) -> None:
        """Compute and cache the frozen features of a dataset, skipping the images that are already cached.

        Args:
            manifest: The dataset.
            model_card: The backbone.
            preprocess: The preprocessing, which is part of the cache key.
        """
        backbone, store = self._get_backbone(model_card), ImageStore(manifest)
        image_provider = ImageProvider(store, ImagePipeline(preprocess, self.runtime))
        with image_provider.open_images(np.arange(len(store.labels))) as images:
            if uncached_count := images.count_uncached(backbone):
                seconds = TimeEstimator(self.runtime).flops_to_seconds(uncached_count * model_card.flops)
                log_message(
                    f"Computing {format_count(uncached_count, 'feature')} on {self.runtime.device}, "
                    f"{format_estimate(seconds)} (resumable)"
                )
            images.fill_cache(backbone)

    def _get_backbone(self, model_card: ModelCard) -> Backbone:
        return self._backbones.setdefault(model_card.fingerprint, Backbone(model_card, self.runtime))
