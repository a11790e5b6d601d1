"""The lifecycle of a method across stages. Runs and exported models share it, so they train identically."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cilbench.backbone.vit import Backbone
from cilbench.errors import CilbenchError
from cilbench.features.images import Images
from cilbench.learning.settings import Settings
from cilbench.learning.stage import Stage, seed_rngs
from cilbench.methods.base import AnyMethod
from cilbench.runtime.serialization import StateDict


class Learner:
    """Constructs a method, and seeds the RNGs before each of its hooks.

    Args:
        method_class: The method to construct.
        settings: An instance of `method_class.settings_type`.
        backbone: The frozen backbone. Its runtime determines the device and precision.
        seed: The run's seed.
    """

    def __init__(self, method_class: type[AnyMethod], settings: Settings, backbone: Backbone, seed: int) -> None:
        seed_rngs(seed, "method")
        self.runtime, self.seed = backbone.runtime, seed
        with self.runtime.pin_precision():
            self.method = method_class(settings, backbone)
        self.class_ranges: list[range] = []

    def restore_state(self, class_ranges: Sequence[range], state: StateDict) -> None:
        """Rebuild the modules of an untrained learner, and load their tensors.

        Args:
            class_ranges: The classes of each completed stage.
            state: The method's state dict after the last of those stages.
        """
        for classes in class_ranges:
            self.grow(classes)
        for name, buffer in list(self.method.named_buffers(remove_duplicate=False)):
            if name in state:  # Replace the buffer, because `load_state_dict` rejects a changed shape.
                module_name, _, buffer_name = name.rpartition(".")
                setattr(self.method.get_submodule(module_name), buffer_name, state[name].to(buffer.device))
        self.method.load_state_dict(state)

    def train_stage(self, classes: range, images: Images, labels: np.ndarray, checkpoint_directory: Path) -> Stage:
        """Train the next stage, and return it with the measurements that the method recorded.

        Args:
            classes: The new classes.
            images: Their training images.
            labels: [image_count], each in `classes`.
            checkpoint_directory: The directory for epoch checkpoints.
        """
        stage = Stage(
            len(self.class_ranges),
            classes,
            images,
            labels,
            self.runtime,
            self.seed,
            checkpoint_directory,
            self.method.recordable,
        )
        self.grow(classes)
        stage.reseed("learn")
        with self.runtime.pin_precision():
            self.method.learn(stage)
        self.method.eval()
        return stage

    @torch.no_grad()
    def compute_scores(self, images: Images) -> Tensor:
        """Return the scores of `images` as an fp32 CPU tensor [image_count, class_count]."""
        with self.runtime.pin_precision():
            scores = self.method.scores(images).float().cpu()
        expected_shape = len(images), self.class_ranges[-1].stop
        if scores.shape != expected_shape:
            raise CilbenchError(
                f"{type(self.method).__name__}.scores() returned shape {tuple(scores.shape)}; "
                f"expected (image_count, class_count) = {expected_shape}."
            )
        if scores.isnan().any():
            raise CilbenchError(
                f"The scores of stage {len(self.class_ranges)} contain NaN; no result was saved.\n"
                "Lower the learning rate with --set, or use --precision fp32."
            )
        return scores

    def grow(self, classes: range) -> None:
        """Add the modules for a stage with the new `classes`, and move them to the device."""
        seed_rngs(self.seed, len(self.class_ranges), "grow")
        with self.runtime.pin_precision():
            self.method.grow(classes)  # On the CPU, so that the initial weights do not depend on the device.
        self.method.to(self.runtime.device).eval()
        self.class_ranges.append(classes)
