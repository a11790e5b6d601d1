"""A synthetic ViT and dataset, small enough to run any method in about a second."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

from cilbench.runtime.device import preserve_rng_state

IMAGE_SIZE = 32


def write_synthetic_backbone(output_directory: Path) -> Path:
    """Write a seeded random ViT of depth 3 and width 32 to `output_directory`, and return its weights file."""
    architecture = "vit_tiny_patch16_224"
    model_args: dict[str, Any] = {"img_size": IMAGE_SIZE, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
    with preserve_rng_state():
        torch.manual_seed(0)
        vit = timm.create_model(architecture, num_classes=0, **model_args)
        for weight in vit.get_submodule("blocks").parameters():
            if weight.ndim == 2:  # With timm's small initial weights, all images would have nearly equal features.
                torch.nn.init.xavier_normal_(weight)
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "config.json").write_text(json.dumps({"architecture": architecture, "model_args": model_args}))
    weights_path = output_directory / "model.safetensors"
    safetensors.torch.save_file(vit.state_dict(), weights_path)
    return weights_path


def write_synthetic_dataset(
    output_directory: Path, train_counts: Sequence[int] = (6, 5, 1, 7, 6), test_count: int = 4
) -> Path:
    """Write images that are a per-class pattern plus Gaussian noise, and return `output_directory`.

    Args:
        output_directory: Receives `{train,test}/class-N/*.png`.
        train_counts: The number of training images of each class.
        test_count: The number of test images per class.
    """
    rng = np.random.default_rng(0)
    for label, train_count in enumerate(train_counts):
        pattern = rng.integers(256, size=3) + np.kron(rng.normal(0, 40, (2, 2, 3)), np.ones((16, 16, 1)))
        for subset, image_count in (("train", train_count), ("test", test_count)):
            class_directory = output_directory / subset / f"class-{label}"
            class_directory.mkdir(parents=True)
            for index in range(image_count):
                pixels = (pattern + rng.normal(0, 25, pattern.shape)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(class_directory / f"{index}.png")
    return output_directory
