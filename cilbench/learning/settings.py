"""The base classes and constrained types of method settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from cilbench.errors import validate_model
from cilbench.results.schema import SettingValue

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Legacy:
    """Declares the value of a setting that restores the arithmetic from before the setting existed.

    With `residual: Annotated[bool, Legacy(False)] = True`, stored settings omit `residual` when it is False, and
    stored settings that lack it load with False. The value must never change.
    """

    value: SettingValue


class Settings(BaseModel):
    """The base class of a method's settings. Each field is a `--set` key, and its docstring is the help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, use_attribute_docstrings=True
    )

    @classmethod
    def get_help(cls, key: str) -> str:
        """Return the help text of the setting `key`. A field redeclared without a docstring inherits its base's."""
        fields = (base.model_fields.get(key) for base in cls.__mro__ if issubclass(base, Settings))
        return next((field.description for field in fields if field and field.description), "")

    @classmethod
    def get_legacy_values(cls) -> dict[str, SettingValue]:
        """Return each setting's `Legacy` value, if it has one. A subclass that redeclares a setting inherits it."""
        return {
            key: annotation.value
            for base in reversed(cls.__mro__)
            if issubclass(base, Settings)
            for key, field in base.model_fields.items()
            for annotation in field.metadata
            if isinstance(annotation, Legacy)
        }

    def to_stored(self) -> dict[str, SettingValue]:
        """Return the values for run ids, cache keys and files: all except those that equal their `Legacy` value."""
        legacy_items = self.get_legacy_values().items()
        return {key: value for key, value in self.model_dump().items() if (key, value) not in legacy_items}

    @classmethod
    def from_stored(cls, values: Mapping[str, SettingValue]) -> Self:
        """Load the `values` that `to_stored` returned in this version or an earlier one."""
        return validate_model(cls, {**cls.get_legacy_values(), **values}, "setting")


class Schedule(Settings):
    """The hyperparameters of the training loop."""

    epochs: Count = 20
    """Number of training epochs per stage."""
    lr: Positive = 0.01
    """Learning rate in the first epoch."""
    lr_decay: Literal["cosine", "none"] = "cosine"
    """Learning rate schedule: cosine decay to zero, updated per epoch, or constant."""
    batch_size: Count = 48
    """Number of examples per optimizer step."""
    weight_decay: Weight = 5e-4
    """L2 penalty on every trained parameter."""

    def get_learning_rate(self, epoch: int) -> float:
        """Return the learning rate for the zero-based `epoch`."""
        return self.lr if self.lr_decay == "none" else self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
