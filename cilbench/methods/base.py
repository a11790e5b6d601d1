"""The base class of all methods, and the cost constants for run time estimates."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, get_args

from torch import Tensor, nn

from cilbench.backbone.vit import Backbone
from cilbench.errors import validate_model
from cilbench.features.images import Images
from cilbench.learning.settings import Settings
from cilbench.learning.stage import Stage
from cilbench.results.schema import SettingValue

# Cost of the forward and backward pass of one training image, in multiples of one inference pass.
ADAPTER_STEP_COST = 2.4  # with the ViT's weights frozen
FULL_STEP_COST = 3.6  # with all weights trainable

Presets = Mapping[str, Mapping[str, SettingValue]]


class StageSize(NamedTuple):
    """The size of one stage, as passed to `Method.passes`."""

    classes: range  # labels of the stage's new classes
    train: int  # number of training images of the new classes
    test: int  # number of test images of all classes seen so far


class Method[S: Settings](nn.Module, ABC):
    """Base class of class-incremental methods. Subclass it as `Method[YourSettings]`.

    The method's state consists of its parameters and buffers, which the runner saves, restores and counts. A buffer
    may change shape. Other attributes are lost on resume unless `__init__` or `grow` recreates them.

    Args:
        settings: The validated settings of the run.
        backbone: The frozen ViT. It is shared between runs and is not part of the state dict.
    """

    version: ClassVar[int] = 1
    """Increment it when the arithmetic or a default changes, so that reports mark older results as out of date."""
    min_loadable_version: ClassVar[int] = 1
    """The oldest version whose state dict and settings still load. Defaults to `version`."""
    presets: ClassVar[Presets] = {}
    """Maps a dataset name to the settings that override the defaults on that dataset."""
    caveat: ClassVar[str] = ""
    """Footnote text for the method's rows in reports."""
    upper_bound: ClassVar[bool] = False
    """True if the method deliberately violates the protocol. Reports exclude it from rankings."""
    reads_frozen_features: bool = True
    """True if the method reads the frozen feature of every image. Used only for the run time estimate."""
    settings_type: ClassVar[type[Settings]] = Settings

    def __init_subclass__(cls) -> None:
        if "version" in vars(cls) and "min_loadable_version" not in vars(cls):
            cls.min_loadable_version = cls.version
        for base in cls.__dict__.get("__orig_bases__", ()):
            concrete_types = (argument for argument in get_args(base) if isinstance(argument, type))
            cls.settings_type = next(concrete_types, cls.settings_type)

    def __init__(self, settings: S, backbone: Backbone) -> None:
        super().__init__()
        self.settings, self.backbone = settings, backbone

    @classmethod
    def resolve_settings(cls, dataset: str, overrides: Mapping[str, object]) -> Settings:
        """Merge the defaults, the dataset's preset and `overrides`, in increasing precedence, and validate them.

        Args:
            dataset: The dataset name, which is looked up in `presets`.
            overrides: Setting values from the user.
        """
        return validate_model(cls.settings_type, {**cls.presets.get(dataset, {}), **overrides}, "setting")

    def grow(self, classes: range) -> None:
        """Create the modules for a new stage. Called before `learn`, and for each completed stage on resume.

        Args:
            classes: The labels of the stage's new classes.
        """

    @abstractmethod
    def learn(self, stage: Stage) -> None:
        """Train on one stage.

        Args:
            stage: The stage's classes, training images and labels. The images are available only during this call.
        """

    @abstractmethod
    def scores(self, images: Images) -> Tensor:
        """Return class scores [N, classes seen], whose argmax is the prediction.

        Args:
            images: N unlabeled images. The scores of one image must not depend on the other images.
        """

    def embed(self, images: Images) -> Tensor:
        """Return the features [N, ...] that the method classifies. `plot tsne` plots them.

        Args:
            images: N unlabeled images.
        """
        return images.features(self.backbone)

    @property
    def recordable(self) -> bool:
        """Whether the training step may be captured as a CUDA graph. True by default only for built-in methods.

        Graph replay skips the step's Python code, so a step with Python-side counters, branches or random numbers
        would give wrong results. External methods must therefore opt in.
        """
        return type(self).__module__.startswith("cilbench.methods.")

    @property
    def parameter_count(self) -> int:
        """The number of parameters of the backbone and the method."""
        return self.backbone.card.parameters + sum(parameter.numel() for parameter in self.parameters())

    def passes(self, stages: Sequence[StageSize]) -> float:
        """Estimate the run's cost in single-image forward passes, excluding the extraction of frozen features.

        Args:
            stages: The size of each stage of the run.
        """
        return 0


def estimate_passes(stages: Sequence[StageSize], passes_per_train_image: float) -> float:
    """Return `Method.passes` for a method whose encoder changes at every stage, so that no features are cached.

    Args:
        stages: The size of each stage.
        passes_per_train_image: The cost of one training image over all epochs, in forward passes.
    """
    return sum(passes_per_train_image * size.train + size.test for size in stages)


AnyMethod = Method[Any]
