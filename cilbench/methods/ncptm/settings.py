"""NC-PTM's settings: the paper's values, its ablations, and the choices that it leaves unspecified."""

from typing import Annotated, Literal

from pydantic import Field

from cilbench.learning.settings import Count, Legacy, Positive, Probability, Schedule, Weight


class NCPTMSettings(Schedule):
    epochs: Count = 20
    """Epochs of the compression module per stage; the paper's 100 overfit small classes."""
    batch_size: Annotated[int, Field(ge=4)] = 256
    """Features per step; BatchNorm needs several."""
    weight_decay: Weight = 0
    """L2 penalty on the compression module."""

    adapter: bool = True
    """Task-Related Adaptation: tune an adapter in the first stage."""
    adapter_epochs: Count = 35
    """Epochs of the adapter on the first stage's images."""
    adapter_lr: Positive = 0.01
    """The adapter's learning rate."""
    adapter_batch_size: Count = 256
    """Images per step of the adapter."""
    adapter_width: Count = 64
    """Width of the adapter's bottleneck."""

    classifier: Literal["etf", "random", "learned"] = "etf"
    """A simplex ETF, fixed random unit vectors, or trained ones."""
    module: Literal["mlp", "linear"] = "mlp"
    """The Feature Compression Module, or one linear layer instead."""
    hidden: Count = 768
    """The module's hidden width."""
    output: Count = 256
    """The module's output width; it grows in steps of this size when the classes outnumber it."""
    input_dropout: Probability = 0.2
    """Dropout on the module's input; the paper has none."""
    hidden_dropout: Probability = 0.5
    """Dropout on its hidden layer; the paper has none."""
    warm_start: Annotated[bool, Legacy(True)] = False
    """Continue from the previous stage's module, instead of training one from scratch on the replay."""
    class_balance: Annotated[Weight, Legacy(0)] = 0.5
    """Exponent of the class weights: the cross-entropy of a class with n examples has weight n ** -class_balance."""

    temperature: Positive = 0.1
    """τ in the cross-entropy."""
    mixup: bool = True
    """Mix pairs of outputs, with a weight from Beta(½, ½)."""
    ce_weight: Weight = 10
    """ξ, the weight of the cross-entropy."""
    logsum: bool = True
    """Optimal Structural Alignment: add the LogSum loss."""
    power: Annotated[float, Field(ge=1)] = 4
    """α in the LogSum loss."""


class ClassMemorySettings(NCPTMSettings):
    draws: Count = 256
    """ρ, the features replayed per class and epoch."""
    new_classes: Literal["resampled", "real", "drawn"] = "resampled"
    """The new classes' features: ρ real ones per class, all real ones, or ρ from their Gaussians."""
