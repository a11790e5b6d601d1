"""The public API for writing a method. docs/own-method.md has two examples."""

from cilbench.backbone.attachments import AllWeights, ParallelAdapter, ScaleAndShift, VisualPrompts
from cilbench.backbone.forward import Attachment
from cilbench.backbone.vit import Backbone
from cilbench.features.images import Images
from cilbench.learning.cosine import Prototypes, class_means, cosines, unit
from cilbench.learning.heads import CosineHead, LinearHead
from cilbench.learning.loop import Features, train
from cilbench.learning.modules import Modules
from cilbench.learning.settings import Count, Legacy, Positive, Schedule, Settings, Weight
from cilbench.learning.stage import Stage
from cilbench.learning.tuning import Tuning, tune
from cilbench.methods.base import Method

__all__ = [
    "AllWeights", "Attachment", "Backbone", "CosineHead", "Count", "Features", "Images", "Legacy", "LinearHead",
    "Method", "Modules", "ParallelAdapter", "Positive", "Prototypes", "ScaleAndShift", "Schedule", "Settings",
    "Stage", "Tuning", "VisualPrompts", "Weight", "class_means", "cosines", "train", "tune", "unit",
]  # fmt: skip
