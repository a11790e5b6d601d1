"""Time estimates, from a run's FLOP count and the device's measured matmul throughput."""

from functools import cached_property

import torch

from cilbench.backbone.vit import Backbone
from cilbench.backbone.weights import skip_weight_loading
from cilbench.experiment.plan import RunPlan
from cilbench.experiment.protocol import ImageProvider
from cilbench.features.pipeline import ImagePipeline
from cilbench.progress import format_duration, log_message
from cilbench.runtime.device import Runtime, preserve_rng_state

# The fraction of the matmul throughput that a run achieves. Only the CPU value is measured.
EFFICIENCY = {"cpu": 0.9, "cuda": 0.25, "mps": 0.5}


class TimeEstimator:
    """Estimates the time of consecutive runs on the device of `runtime`, without loading backbone weights."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._filled_caches: set[tuple[str, str, str]] = set()  # feature caches that an earlier run will have filled

    def estimate_run_seconds(self, run_plan: RunPlan) -> float | None:
        """Return the time of `run_plan` if it follows the runs estimated so far, or None if its method raises."""
        # A separate Backbone, because a constructor that reads `backbone.vit` caches the weightless model in it.
        meta_backbone = Backbone(run_plan.card, Runtime(torch.device("meta"), "fp32"))
        try:
            with preserve_rng_state(), skip_weight_loading.set(True):
                method = run_plan.method_info.method_class(run_plan.settings, meta_backbone)
                pass_count = method.passes(run_plan.partition.stage_sizes)
        except Exception as error:  # A defective method must fail only its own run.
            log_message(f"Cannot estimate the time of {run_plan}: {type(error).__name__}: {error}")
            return None
        if method.reads_frozen_features:
            pass_count += self._count_uncached_images(run_plan)
        return self.flops_to_seconds(pass_count * run_plan.card.flops)

    def flops_to_seconds(self, flops: float) -> float:
        """Return the time of `flops` floating-point operations. The first nonzero call benchmarks the device."""
        return flops / self._flops_per_second if flops else 0

    def _count_uncached_images(self, run_plan: RunPlan) -> int:
        spec = run_plan.spec
        cache_key = spec.data_fingerprint, spec.weights_fingerprint, spec.preprocess_fingerprint
        if cache_key in self._filled_caches:
            return 0
        if not (spec.shots or spec.stages):
            self._filled_caches.add(cache_key)
        pipeline = ImagePipeline(run_plan.preprocess, self.runtime)
        with ImageProvider(run_plan.store, pipeline).open_images(run_plan.partition.all_indices) as images:
            return images.count_uncached(Backbone(run_plan.card, self.runtime))

    @cached_property
    def _flops_per_second(self) -> float:
        return self.runtime.measure_matmul_flops() * EFFICIENCY[self.runtime.device.type]


def format_estimate(seconds: float | None) -> str:
    """Format `seconds` with a resolution of at most one minute. None means that there is no estimate."""
    if seconds is None:
        return "no estimate"
    return "under a minute" if seconds < 60 else f"about {format_duration(max(seconds, 90))}"
