"""The stage loop: train, evaluate, checkpoint. It controls which images a method can access at each stage."""

import platform
import time
from datetime import UTC, datetime
from importlib.metadata import version

from cilbench.backbone.vit import Backbone
from cilbench.experiment.checkpoint import Checkpoint, CheckpointIndex
from cilbench.experiment.evaluation import count_correct
from cilbench.experiment.learner import Learner
from cilbench.experiment.overwrite import REUSE_ALL, OverwritePolicy
from cilbench.experiment.plan import RunPlan
from cilbench.experiment.protocol import ImageProvider
from cilbench.features.pipeline import ImagePipeline
from cilbench.learning.checkpoint_timer import CheckpointTimer
from cilbench.progress import log_message
from cilbench.results.schema import Environment, Result, StageRecord
from cilbench.runtime.memory import trim_heap

RECORDED_PACKAGES = ("cilbench", "torch", "timm", "numpy", "pillow")
MIN_TRIM_STAGE_SECONDS = 1  # The page faults that follow `trim_heap` would measurably slow a shorter stage.


class Runner:
    """Executes one run.

    Args:
        run_plan: The spec, method, settings and stage partition of the run.
        backbone: The frozen backbone for `run_plan.card`. Its runtime determines the device and precision.
        pipeline: The image pipeline for `run_plan.preprocess`.
    """

    def __init__(self, run_plan: RunPlan, backbone: Backbone, pipeline: ImagePipeline) -> None:
        self.run_plan, self.partition = run_plan, run_plan.partition
        self.backbone, self.runtime = backbone, backbone.runtime
        self.image_provider = ImageProvider(run_plan.store, pipeline)
        self.checkpoint = Checkpoint(run_plan.spec.id)

    def create_learner(self) -> Learner:
        """Return an untrained learner."""
        run_plan = self.run_plan
        return Learner(run_plan.method_info.method_class, run_plan.settings, self.backbone, run_plan.spec.seed)

    def load_final_learner(self) -> Learner | None:
        """Restore the learner from the checkpoint. Returns None unless the checkpoint is intact and complete."""
        index = self.checkpoint.load_index()
        return self._restore_learner(index) if index and self._is_complete(index) else None

    def execute_stages(self, overwrite_policy: OverwritePolicy = REUSE_ALL) -> tuple[Result, Learner]:
        """Run the remaining stages, and return the result and the trained learner.

        Args:
            overwrite_policy: Determines whether an existing checkpoint is resumed or discarded.
        """
        self.runtime.reset_peak_memory()
        learner, index = self._load_or_create_learner(overwrite_policy)
        checkpoint_timer, stage_count = CheckpointTimer(), len(self.partition.class_ranges)
        for stage_index in range(len(index.stages), stage_count):
            record = self._run_stage(learner, stage_index)
            index.stages.append(record)
            index.peak_memory_bytes = max(index.peak_memory_bytes or 0, self.runtime.get_peak_memory()) or None
            log_message(f"Stage {stage_index + 1}/{stage_count}: {record.accuracy:.2f}% on {record.classes} classes")
            if record.learn_seconds + record.test_seconds > MIN_TRIM_STAGE_SECONDS:
                trim_heap()
            if checkpoint_timer.is_due or self._is_complete(index):
                with checkpoint_timer.measure_save():
                    self.checkpoint.save(index, learner.method)
        result = Result(
            spec=self.run_plan.spec,
            method_file=self.run_plan.method_file,
            overrides=self.run_plan.overrides,
            partition=self.run_plan.manifest.partition,
            upper_bound=learner.method.upper_bound,
            caveat=learner.method.caveat,
            class_order=self.partition.class_order,
            class_names=[self.run_plan.manifest.classes[label] for label in self.partition.class_order],
            stages=index.stages,
            peak_memory_bytes=index.peak_memory_bytes,
            environments=index.environments,
            finished=datetime.now(UTC),
        )
        return result, learner

    def _is_complete(self, index: CheckpointIndex) -> bool:
        return len(index.stages) == len(self.partition.class_ranges)

    def _load_or_create_learner(self, overwrite_policy: OverwritePolicy) -> tuple[Learner, CheckpointIndex]:
        environment = Environment(
            device=self.runtime.device.type,
            precision=self.runtime.precision,
            hardware=self.runtime.describe_hardware(),
            versions={"python": platform.python_version()} | {name: version(name) for name in RECORDED_PACKAGES},
        )
        if (index := self.checkpoint.load_index()) and overwrite_policy.can_resume_checkpoint(index):
            # An incomplete checkpoint resumes in any environment; a complete one is reused only in its own.
            is_compatible = not self._is_complete(index) or index.environments == [environment]
            if is_compatible and (learner := self._restore_learner(index)):
                if index.stages:
                    log_message(f"Resuming after stage {len(index.stages)}")
                if environment not in index.environments:
                    index.environments.append(environment)
                return learner, index
        return self.create_learner(), self.checkpoint.reset(environment, overwrite_policy.force_token)

    def _restore_learner(self, index: CheckpointIndex) -> Learner | None:
        if (state := self.checkpoint.load_state(index)) is None:
            return None
        learner = self.create_learner()
        if index.stages:
            learner.restore_state(self.partition.class_ranges[: len(index.stages)], state)
        return learner

    def _run_stage(self, learner: Learner, stage_index: int) -> StageRecord:
        partition, classes = self.partition, self.partition.class_ranges[stage_index]
        start_time = time.monotonic()
        train_indices = partition.get_train_indices(classes)
        with self.image_provider.open_images(train_indices) as images:
            stage_directory = self.checkpoint.get_stage_directory(stage_index)
            stage = learner.train_stage(classes, images, partition.labels[train_indices], stage_directory)
        train_end_time = time.monotonic()
        test_indices = partition.get_test_indices(classes)
        with self.image_provider.open_images(test_indices) as images:
            scores = learner.compute_scores(images)
        return StageRecord(
            classes=classes.stop,
            **count_correct(scores, partition.labels[test_indices], partition.class_ranges[: stage_index + 1]),
            learn_seconds=round(train_end_time - start_time + stage.resumed_seconds, 3),
            test_seconds=round(time.monotonic() - train_end_time, 3),
            trained_parameters=stage.trained_parameters,
            parameters=learner.method.parameter_count,
            kept_bytes=sum(tensor.nbytes for tensor in learner.method.state_dict().values()),
            measures=stage.measures,
        )
