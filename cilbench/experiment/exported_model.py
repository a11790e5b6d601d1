"""Exported models: single files that support prediction and adding classes.

A model is a safetensors file with the method's state dict, and a `ModelMetadata` as JSON in its header. It
references its method and backbone by name and contains neither, so loading it executes no code from the file.
"""

import shutil
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from cilbench.backbone.vit import Backbone
from cilbench.backbone.weights import resolve_by_fingerprint
from cilbench.data.ingest import normalize_class_name
from cilbench.data.transforms import Preprocess
from cilbench.data.unprepared import find_images, hash_image_files, open_training_images
from cilbench.errors import CilbenchError, check_format_version, format_truncated_list
from cilbench.experiment.checkpoint import Checkpoint
from cilbench.experiment.estimate import TimeEstimator, format_estimate
from cilbench.experiment.learner import Learner
from cilbench.experiment.plan import resolve_spec_backbone
from cilbench.features.images import Images
from cilbench.features.pipeline import ImagePipeline
from cilbench.filesystem import check_output_file, hash_json, is_stream
from cilbench.methods.base import StageSize
from cilbench.methods.registry import MethodInfo, load_registered_method, resolve_method
from cilbench.progress import format_count, log_message
from cilbench.results.schema import Result, SettingValue
from cilbench.runtime.device import Runtime
from cilbench.runtime.serialization import StateDict, hash_tensors, load_tensors, read_metadata, save_tensors

FORMAT_VERSION = 1
METADATA_KEY = "cilbench model"
MODEL_SUFFIX = ".safetensors"


class ModelMetadata(BaseModel):
    """The JSON stored under `METADATA_KEY`."""

    format: Literal[1] = 1
    method: str
    method_version: int | str
    settings: dict[str, SettingValue]
    backbone: str
    weights_fingerprint: str
    preprocess: Preprocess
    seed: int
    stages: list[list[str]]  # the class names of each stage, in the order of the score columns
    upcoming: list[str]  # the remaining class order of a run that stopped early, which `learn` follows

    @property
    def class_names(self) -> list[str]:
        return [name for stage in self.stages for name in stage]

    @property
    def class_ranges(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(accumulate(map(len, self.stages), initial=0))]


class Prediction(NamedTuple):
    """One predicted class of one image. `rank` 1 has the highest `score`."""

    path: str
    rank: int
    label: str
    score: float


def export_model(result: Result, output_path: Path) -> None:
    """Write the final checkpoint of the run `result` to the model file `output_path`."""
    spec = result.spec
    if (state := Checkpoint(result.id).load_final_state(result)) is None:
        raise CilbenchError(
            f"The final checkpoint of run {result.id} is not in the cache directory; `clean` may have deleted it.\n"
            "Run it again with --force, then export."
        )
    boundaries = [0, *(stage.classes for stage in result.stages)]
    metadata = ModelMetadata(
        **spec.model_dump(include=set(ModelMetadata.model_fields) - {"preprocess", "stages"}),
        preprocess=resolve_spec_backbone(spec)[1],
        stages=[result.class_names[start:stop] for start, stop in pairwise(boundaries)],
        upcoming=result.class_names[boundaries[-1] :],
    )
    _write_model(output_path, metadata, state)


class ExportedModel:
    """A loaded model file."""

    def __init__(self, metadata: ModelMetadata, learner: Learner) -> None:
        self.metadata, self.learner = metadata, learner

    @classmethod
    def load(cls, path: Path, runtime: Runtime, backbone: str | None = None, method: str | None = None) -> Self:
        """Load a model file.

        Args:
            path: The model file.
            runtime: The device and precision.
            backbone: The weights file, if the model was trained from a local one that is no longer cached.
            method: The Python file, if the model's method is not registered.
        """
        metadata = _read_model_metadata(path)
        state, _ = load_tensors(path)
        method_class = _resolve_model_method(metadata, method).method_class
        model_card = resolve_by_fingerprint(metadata.backbone, metadata.weights_fingerprint, backbone)
        settings = method_class.settings_type.from_stored(metadata.settings)
        learner = Learner(method_class, settings, Backbone(model_card, runtime), metadata.seed)
        learner.restore_state(metadata.class_ranges, state)
        return cls(metadata, learner)

    def save(self, path: Path) -> None:
        """Write the model to `path`. An existing file must be a model that this model supersedes."""
        _write_model(path, self.metadata, self.learner.method.state_dict())

    def predict(self, paths: Sequence[Path], top: int) -> list[Prediction]:
        """Classify images.

        Args:
            paths: Image files, or directories to search for them.
            top: The maximum number of predictions per image.
        """
        image_paths, class_names, preprocess = find_images(paths), self.metadata.class_names, self.metadata.preprocess
        keys = hash_image_files(image_paths, ignore_metadata=preprocess.ignores_metadata)
        with TemporaryDirectory() as temporary_directory:  # Keeps these features out of the persistent cache.
            pipeline = ImagePipeline(preprocess, self.learner.runtime, Path(temporary_directory))
            scores = self.learner.compute_scores(Images(keys, lambda index: image_paths[index].read_bytes(), pipeline))
        top_scores, top_labels = (tensor[:, :top].tolist() for tensor in scores.sort(descending=True, stable=True))
        return [
            Prediction(str(path), rank, class_names[label], score)
            for path, image_scores, image_labels in zip(image_paths, top_scores, top_labels, strict=True)
            for rank, (score, label) in enumerate(zip(image_scores, image_labels, strict=True), 1)
        ]

    def learn(self, path: Path) -> list[str]:
        """Train one more stage on the labeled images at `path`, and return the names of the new classes."""
        metadata, learner = self.metadata, self.learner
        source = open_training_images(path, metadata.class_names, ignore_metadata=metadata.preprocess.ignores_metadata)
        with source as (keys, label_names, read_image):
            new_class_names = self._order_new_classes(set(label_names))
            classes = range(len(metadata.class_names), len(metadata.class_names) + len(new_class_names))
            label_by_name = dict(zip(new_class_names, classes, strict=True))
            labels = np.array([label_by_name[name] for name in label_names])
            images = Images(keys, read_image, ImagePipeline(metadata.preprocess, learner.runtime))
            self._log_estimate(StageSize(classes, len(images), 0))
            state_hash = hash_tensors(learner.method.state_dict())
            input_hash = hash_json(state_hash, metadata.model_dump(), images.fingerprint, label_names)
            checkpoint = Checkpoint(f"learn-{input_hash[:10]}")
            learner.train_stage(classes, images, labels, checkpoint.get_stage_directory(0))
        if not all(tensor.isfinite().all() for tensor in learner.method.state_dict().values()):
            raise CilbenchError("Training produced NaN or infinite weights; the model file was not modified.")
        shutil.rmtree(checkpoint.directory, ignore_errors=True)
        metadata.stages.append(new_class_names)
        metadata.upcoming = [name for name in metadata.upcoming if name not in label_by_name]
        return new_class_names

    def _order_new_classes(self, names: set[str]) -> list[str]:
        """Order `names` as in `metadata.upcoming`, then alphabetically. Rejects classes that the model has."""
        existing_names = set(map(normalize_class_name, self.metadata.class_names))
        if duplicates := sorted(name for name in names if normalize_class_name(name) in existing_names):
            raise CilbenchError(
                f"The model already has these classes: {format_truncated_list(duplicates)}.\n"
                "Pass a directory that contains only new classes."
            )
        upcoming_names = [name for name in self.metadata.upcoming if name in names]
        return upcoming_names + sorted(names - set(upcoming_names))

    def _log_estimate(self, stage_size: StageSize) -> None:
        method, runtime = self.learner.method, self.learner.runtime
        previous_sizes = [StageSize(classes, 0, 0) for classes in self.learner.class_ranges]
        pass_count = method.passes([*previous_sizes, stage_size]) - method.passes(previous_sizes)
        if method.reads_frozen_features:
            pass_count += stage_size.train
        estimate = format_estimate(TimeEstimator(runtime).flops_to_seconds(pass_count * method.backbone.card.flops))
        log_message(f"Learning from {format_count(stage_size.train, 'image')} on {runtime.device}, {estimate}")


def check_output_path(path: Path, metadata: ModelMetadata) -> ModelMetadata | None:
    """Raise `CilbenchError` unless a model can be written to `path`. Return the metadata of the model it replaces.

    Args:
        path: A stream, a new or empty `MODEL_SUFFIX` file, or a writable model of the same method and backbone.
        metadata: The model to write.
    """
    if is_stream(path):
        return None
    has_content = path.is_file() and path.stat().st_size > 0
    if not has_content and path.suffix.lower() != MODEL_SUFFIX:
        raise CilbenchError(
            f"A model is a safetensors file, but {path} does not end in {MODEL_SUFFIX}.\n"
            "Choose another path with --output."
        )
    check_output_file(path)
    if not has_content:
        return None
    if METADATA_KEY not in read_metadata(path):
        raise CilbenchError(f"{path} exists and is not a cilbench model.\nChoose another path with --output.")
    existing = _read_model_metadata(path)
    if (existing.method, existing.weights_fingerprint) != (metadata.method, metadata.weights_fingerprint):
        raise CilbenchError(
            f"{path} is a model of another method or backbone: {existing.method} on {existing.backbone}.\n"
            "Delete the file, or choose another path with --output."
        )
    return existing


def _write_model(path: Path, metadata: ModelMetadata, state: StateDict) -> None:
    existing = check_output_path(path, metadata)
    existing_names = existing.class_names if existing else []
    if missing_names := sorted(set(existing_names) - set(metadata.class_names)):
        raise CilbenchError(
            f"Overwriting {path} would remove these classes: {format_truncated_list(missing_names)}.\n"
            "Delete the file, or choose another path with --output."
        )
    save_tensors(path, state, **{METADATA_KEY: metadata.model_dump_json()})


def _read_model_metadata(path: Path) -> ModelMetadata:
    if not path.is_file():
        raise CilbenchError(f"Model file {path} does not exist.")
    if not (metadata_json := read_metadata(path).get(METADATA_KEY)):
        raise CilbenchError(f"{path} is corrupt or is not a cilbench model.\nCreate one with `cilbench export`.")
    try:
        return ModelMetadata.model_validate_json(metadata_json)
    except ValidationError as error:
        check_format_version(path, metadata_json, FORMAT_VERSION)
        raise CilbenchError(f"{path} is corrupt: its '{METADATA_KEY}' metadata is invalid.") from error


def _resolve_model_method(metadata: ModelMetadata, override: str | None) -> MethodInfo:
    """Resolve `override`, or else the registered method. A path in `metadata` is never executed."""
    name, version = metadata.method, metadata.method_version
    if isinstance(version, str) and not override:
        raise CilbenchError(
            f"The model's method is defined in {name}, which the model file does not contain.\n"
            "Pass its path with --method."
        )
    method_info = resolve_method(override) if override else load_registered_method(name)
    if not (method_info.file or method_info.name == name):
        raise CilbenchError(f"The model's method is {name}, not {method_info.name}.\nCorrect or omit --method.")
    method_info.check_loadable(version, "The model")
    return method_info
