"""The schema of a result file, documented in docs/results.md. Field names are stored, so they must not change."""

import re
from statistics import fmean
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from cilbench.filesystem import hash_json

FORMAT_VERSION = 1
PAPER_SEED = 1993

Partition = Literal["checksum verified", "counts match", "other partition", "own images"]
SettingValue = bool | int | float | str | None


class RunSpec(BaseModel):
    """All inputs that determine a run's result, up to floating-point rounding."""

    model_config = ConfigDict(frozen=True)

    method: str
    method_version: int | str  # the hash of the source code for a method loaded from a Python file
    settings: dict[str, SettingValue]
    dataset: str
    data_fingerprint: str
    backbone: str
    weights_fingerprint: str
    preprocess: str
    preprocess_fingerprint: str
    split: str
    seed: int
    shots: int | None
    stages: int | None  # the --stages limit; None if the run includes every stage
    validation: bool

    @property
    def id(self) -> str:
        """A readable slug and a hash. The hash covers the dataset and backbone by fingerprint, not by name."""
        slug = re.sub(r"[^\w.-]+", "_", f"{self.method}-{self.dataset}-{self.split}-{self.seed}")
        return f"{slug}-{hash_json(self.model_dump(exclude={'dataset', 'backbone'}))[:10]}"


class StageRecord(BaseModel):
    """The evaluation after one stage. Item j of each list counts test images of the classes of stage j."""

    classes: int  # number of classes seen so far
    correct: list[NonNegativeInt]
    top5: list[NonNegativeInt]
    total: list[NonNegativeInt]
    learn_seconds: float
    test_seconds: float
    trained_parameters: int
    parameters: int  # total of the backbone and the method
    kept_bytes: int  # size of the method's state after this stage
    measures: dict[str, float] = {}

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        counts = zip(self.correct, self.top5, self.total, strict=True)
        if not (sum(self.total) and all(correct <= top5 <= total for correct, top5, total in counts)):
            raise ValueError(
                "expected correct <= top5 <= total and sum(total) > 0, "
                f"got correct={self.correct}, top5={self.top5}, total={self.total}"
            )
        return self

    @property
    def accuracy(self) -> float:
        """A_t in percent, averaged over images rather than over tasks."""
        return 100 * sum(self.correct) / sum(self.total)


class Environment(BaseModel):
    """The device and library versions that a run used."""

    device: str
    precision: str
    hardware: str
    versions: dict[str, str]


class Result(BaseModel):
    """A finished run. It stores counts, from which all accuracies are derived."""

    format: Literal[1] = 1
    spec: RunSpec
    method_file: str | None = None
    overrides: dict[str, SettingValue]  # the settings that differ from the method's defaults on this dataset
    partition: Partition
    upper_bound: bool
    caveat: str
    class_order: list[int]
    class_names: list[str]  # in the order of class_order
    stages: list[StageRecord] = Field(min_length=1)
    peak_memory_bytes: int | None
    environments: list[Environment]  # more than one if the run was resumed in a different environment
    finished: AwareDatetime

    @model_validator(mode="after")
    def _validate_stage_lengths(self) -> Self:
        for index, stage in enumerate(self.stages):
            if len(stage.total) != index + 1:
                raise ValueError(f"expected len(stages[{index}].total) == {index + 1}, got {len(stage.total)}")
        return self

    @property
    def id(self) -> str:
        """The run id, which is also the stem of the result file."""
        return self.spec.id

    @property
    def curve(self) -> list[float]:
        """A_1 … A_T: the accuracy after each stage, in percent."""
        return [stage.accuracy for stage in self.stages]

    @property
    def average(self) -> float:
        """Ā: the mean of `curve`."""
        return fmean(self.curve)

    @property
    def last(self) -> float:
        """A_T: the accuracy after the last stage, in percent."""
        return self.stages[-1].accuracy

    def __repr__(self) -> str:
        return f"<Result {self.id}: average {self.average:.2f}, last {self.last:.2f}>"

    __str__ = __repr__
