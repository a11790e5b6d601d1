"""The training loop of all methods: epochs, seeding and resumption from checkpoints."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils import deterministic

from cilbench.errors import CilbenchError
from cilbench.learning.checkpoint_timer import CheckpointTimer
from cilbench.learning.settings import Schedule
from cilbench.learning.stage import Batch, Stage
from cilbench.learning.trainer import EncodeFunction, LossFunction, OptimizerName, Trainer
from cilbench.progress import track_progress
from cilbench.runtime.device import Runtime
from cilbench.runtime.memory import trim_heap


@dataclass(frozen=True)
class Features:
    """Labeled features that `train` uses instead of the stage's images.

    Attributes:
        count: The number of examples per epoch.
        epoch: Returns one epoch's features [count, D] and labels [count], on the device. Called once per epoch.
    """

    count: int
    epoch: Callable[[], Batch]

    def iter_batches(self, runtime: Runtime, batch_size: int) -> Iterator[Batch]:
        """Return an iterator over one shuffled epoch.

        Args:
            runtime: Provides the autocast context in which `epoch` is called.
            batch_size: The maximum size. Sizes differ by at most 1, so BatchNorm gets no remainder of one example.
        """
        with runtime.autocast():
            features, labels = self.epoch()
        permutation = torch.randperm(len(labels), device=labels.device)
        batch_count = math.ceil(len(labels) / batch_size)
        return ((features[indices], labels[indices]) for indices in permutation.tensor_split(batch_count))


def train(
    stage: Stage,
    model: nn.Module,
    loss: LossFunction,
    schedule: Schedule,
    *,
    optimizer: OptimizerName = "sgd",
    features: Features | None = None,
    encode: EncodeFunction | None = None,
    name: str = "training",
    checkpoint: Path | None = None,
) -> None:
    """Minimize a loss on the stage's augmented images, resuming from the last epoch checkpoint if there is one.

    Args:
        stage: The current stage.
        model: Must contain all state that training changes, and nothing else: checkpoints save its state dict.
            It is left in eval mode.
        loss: Returns the mean loss of `(inputs, labels)`. It receives images in micro-batches.
        schedule: The epoch count, learning rate, batch size and weight decay.
        optimizer: "sgd" (with momentum 0.9) or "adam".
        features: Features to train on instead of the images.
        encode: Required if `loss` compares images with each other. `loss` then receives `encode(pixels)` for the
            whole batch instead of pixels.
        name: Seeds the epochs and names the checkpoint. A name that repeats in a stage is numbered.
        checkpoint: The checkpoint path. Defaults to `<name>.safetensors` in `stage.checkpoint_directory`.

    Raises:
        CilbenchError: The loss of an epoch is NaN or infinite.
    """
    runtime, batch_size = stage.runtime, schedule.batch_size
    micro_batch_size = None if features or encode else runtime.micro_batch_size
    trainer = Trainer(model, loss, schedule, runtime, optimizer, micro_batch_size, encode, stage.recordable)
    stage.count_trained_parameters(trainer.parameters)

    name, checkpoint = stage.reserve_checkpoint(name, checkpoint)
    checkpoint_timer = CheckpointTimer()
    completed_epochs, previous_seconds = trainer.load_checkpoint(checkpoint)
    stage.resumed_seconds += previous_seconds
    start_time = time.monotonic() - previous_seconds

    epoch_size, unit = (features.count, "features") if features else (len(stage.images), "images")
    example_count = (schedule.epochs - completed_epochs) * epoch_size
    model.train()
    with (
        _enable_determinism(runtime),
        track_progress(f"Stage {stage.index + 1} {name}", example_count, unit) as advance,
    ):
        for epoch in range(completed_epochs, schedule.epochs):
            trainer.set_learning_rate(schedule.get_learning_rate(epoch))
            loss_sum, rng = torch.zeros((), device=runtime.device), stage.reseed(name, epoch)
            batches = features.iter_batches(runtime, batch_size) if features else stage.iter_batches(rng, batch_size)
            for inputs, labels in batches:
                loss_sum += trainer.step(inputs, labels)
                advance(len(labels))
            if not math.isfinite(loss_sum.item()):  # The only device synchronization in an epoch.
                raise CilbenchError(
                    f"The loss became NaN or infinite in stage {stage.index + 1}, epoch {epoch + 1}; "
                    "no result was recorded.\n"
                    "Lower the learning rate with --set, or try --precision fp32."
                )
            if checkpoint_timer.is_due:
                with checkpoint_timer.measure_save():
                    trim_heap()  # Release the activations' pages, because the checkpoint is serialized in memory.
                    trainer.save_checkpoint(checkpoint, epoch + 1, time.monotonic() - start_time)
    model.eval().zero_grad()
    if not features:  # Otherwise the pixels and activations would add to the peak memory of fitting a head next.
        stage.images.clear_image_cache()
        trim_heap()
    stage.reseed(name, "after")  # Later random numbers must not depend on whether training was resumed.


@contextmanager
def _enable_determinism(runtime: Runtime) -> Iterator[None]:
    """On CUDA, the backward pass of attention sums in a nondeterministic order by default."""
    if runtime.device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    previous_fill = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    # Filling would launch an additional kernel for every allocation.
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        deterministic.fill_uninitialized_memory = previous_fill  # type: ignore[attr-defined]
