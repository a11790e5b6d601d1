"""Tuning an attachment on one stage's classes, with the tuned weights cached across runs."""

from torch import Tensor, nn

from cilbench.backbone.forward import Attachment
from cilbench.backbone.vit import Backbone
from cilbench.filesystem import acquire_lock, get_cache_directory, hash_json
from cilbench.learning.heads import CosineHead
from cilbench.learning.loop import train
from cilbench.learning.losses import LossSettings
from cilbench.learning.settings import Count, Schedule
from cilbench.learning.stage import Stage
from cilbench.progress import log_message
from cilbench.runtime.serialization import CorruptFileError, load_tensors, save_tensors

TUNING_CACHE_VERSION = 1  # raise it with any change to the arithmetic of `tune` or of the training loop


class Tuning(Schedule, LossSettings):
    """The schedule and loss that an attachment is tuned with."""


class AdapterTuningSettings(Tuning):
    width: Count = 64
    """Width of the adapter's bottleneck."""


def tune(stage: Stage, backbone: Backbone, attached: Attachment, settings: Tuning) -> None:
    """Train `attached` under a cosine head that is then discarded, and freeze it.

    Args:
        stage: Provides the training images and labels.
        backbone: The frozen ViT.
        attached: The attachment to train in place.
        settings: The schedule and loss. Its fields beyond those of `Tuning` are ignored.
    """
    attached.requires_grad_()
    stage.reseed("tuning head")
    head = CosineHead(backbone.width, len(stage.classes)).to(stage.runtime.device)
    model = nn.ModuleList([attached, head])

    def compute_loss(pixels: Tensor, labels: Tensor) -> Tensor:
        return settings.classification_loss(head(backbone(pixels, attached)), labels - stage.classes.start)

    key = hash_json(
        TUNING_CACHE_VERSION,
        backbone.with_attachment(attached).fingerprint,  # includes the initial weights
        stage.images.fingerprint,
        stage.host_labels.tolist(),
        [stage.seed, stage.index, stage.runtime.device.type],
        {name: value for name, value in settings.to_stored().items() if name in Tuning.model_fields},
    )
    path = get_cache_directory() / "tuned" / f"{key}.safetensors"
    with acquire_lock("tuning", key, description="tuning the same weights"):
        try:
            attached.load_state_dict(load_tensors(path)[0])
            stage.count_trained_parameters(model.parameters())
            log_message(f"Stage {stage.index + 1}: using cached tuned weights")
        except CorruptFileError:  # or missing
            # Other runs will reuse these weights, so the checkpoint is named by the same key.
            train(
                stage, model, compute_loss, settings, name="tuning", checkpoint=stage.checkpoint_directory / path.name
            )
            save_tensors(path, attached.state_dict())
    attached.eval().requires_grad_(False)
    stage.reseed("tuned")
