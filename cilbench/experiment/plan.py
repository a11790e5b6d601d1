"""Expansion of a `RunRequest` into `RunPlan`s. All validation happens here, before any run starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from cilbench.backbone.aliases import DEFAULT_BACKBONE, get_alias
from cilbench.backbone.card import ModelCard
from cilbench.backbone.weights import find_cached_cards, resolve_backbone, resolve_by_fingerprint
from cilbench.data.catalog import DIGITS, load_catalog, normalize_dataset_name
from cilbench.data.manifest import Manifest, load_all_manifests, load_manifest
from cilbench.data.splits import Split
from cilbench.data.store import ImageStore
from cilbench.data.transforms import Preprocess
from cilbench.errors import CilbenchError, make_unknown_name_error
from cilbench.experiment.protocol import PartitionCache, StagePartition
from cilbench.learning.settings import Count, Settings
from cilbench.methods.registry import MethodInfo, load_registered_method, resolve_method
from cilbench.progress import log_message
from cilbench.results.naming import format_row_name
from cilbench.results.schema import PAPER_SEED, RunSpec, SettingValue
lazy from cilbench.data.prepare import prepare_dataset

PREPROCESS_NAMES = ("paper", "native", "light")

OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | int | Path) else value)
NameOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
SettingKey = Annotated[str, AfterValidator(lambda key: key.strip().replace("-", "_"))]


class RunRequest(BaseModel):
    """The options of `cilbench.run` that affect results. The field names are also the keys of a sweep file."""

    model_config = ConfigDict(extra="forbid")

    method: Annotated[list[NameOrPath], OneOrMore, Field(min_length=1)]
    dataset: Annotated[list[str], OneOrMore] = []
    split: str | None = None
    seed: Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], OneOrMore, Field(min_length=1)] = [PAPER_SEED]
    backbone: NameOrPath = DEFAULT_BACKBONE
    preprocess: str | None = None
    settings: dict[SettingKey, Any] = {}
    shots: Count | None = None
    stages: Count | None = None
    validation: bool = Field(default=False, alias="validate")


@dataclass(frozen=True)
class RunPlan:
    """A validated run, with every name in `spec` resolved."""

    spec: RunSpec
    method_info: MethodInfo
    settings: Settings
    overrides: dict[str, SettingValue]  # the settings that differ from the method's defaults on this dataset
    store: ImageStore
    partition: StagePartition
    card: ModelCard
    preprocess: Preprocess

    @property
    def manifest(self) -> Manifest:
        return self.store.manifest

    @property
    def method_file(self) -> str | None:
        """The path of the method's source file, or None for a registered method."""
        return str(self.method_info.file) if self.method_info.file else None

    def serialize(self) -> SerializedRun:
        return SerializedRun(spec=self.spec, overrides=self.overrides, method_file=self.method_file)

    def __str__(self) -> str:
        spec = self.spec
        options = {"backbone": get_alias(spec.backbone), "shots": spec.shots, "stages": spec.stages}
        details = [f"{key} {value}" for key, value in options.items() if value and value != DEFAULT_BACKBONE]
        parts = [f"{format_row_name(spec.method, self.overrides)} on {spec.dataset} {spec.split}", f"seed {spec.seed}"]
        return ", ".join(parts + details + ["validation"] * spec.validation)


class SerializedRun(BaseModel):
    """A run as plain data, for another process or a later command."""

    spec: RunSpec
    overrides: dict[str, SettingValue]
    method_file: str | None

    def resolve_plan(self) -> RunPlan:
        """Rebuild the plan. Raises `CilbenchError` if the method, dataset or backbone no longer matches `spec`."""
        spec = self.spec
        method_info = resolve_method(self.method_file) if self.method_file else load_registered_method(spec.method)
        store = ImageStore(_require_manifest(spec.dataset))
        model_card, preprocess = resolve_spec_backbone(spec)
        method_info.check_loadable(spec.method_version, f"Run {spec.id}")
        if store.manifest.fingerprint != spec.data_fingerprint:
            raise CilbenchError(f"Dataset {spec.dataset} has changed since run {spec.id} was planned.\nRun it again.")
        settings = method_info.method_class.settings_type.from_stored(spec.settings)
        partition = StagePartition.from_spec(spec, store)
        return RunPlan(spec, method_info, settings, self.overrides, store, partition, model_card, preprocess)


class DatasetNotPreparedError(CilbenchError):
    """The dataset is in the catalog, but `prepare` has not stored it."""

    def __init__(self, dataset: str) -> None:
        super().__init__(f"Dataset {dataset} is not prepared.\nRun: cilbench prepare {dataset}")
        self.dataset = dataset


def plan_runs(request: RunRequest, partition_cache: PartitionCache | None = None) -> list[RunPlan]:
    """Return one plan per combination of dataset, method and seed, in that nesting order.

    Args:
        request: The options to expand.
        partition_cache: Shares image stores and partitions with the plans of other requests.
    """
    partition_cache = partition_cache or PartitionCache()
    methods = resolve_methods(request)
    requested_split = Split.parse(request.split) if request.split is not None else None
    manifests = _resolve_datasets(request.dataset, requested_split)
    model_card = resolve_backbone(request.backbone)  # Resolved last, because it may download weights.
    run_plans = []
    for store in map(partition_cache.get_store, manifests):
        manifest = store.manifest  # A concurrent `prepare` may have replaced the version in `manifests`.
        preprocess = resolve_preprocess(request.preprocess, manifest, model_card)
        split = requested_split or Split.parse(manifest.split)
        stops_early = request.stages is not None and request.stages < len(split.get_class_ranges(len(manifest.classes)))
        for (method_info, requested_settings), seed in product(methods, dict.fromkeys(request.seed)):
            settings = method_info.method_class.resolve_settings(manifest.name, requested_settings)
            defaults = method_info.method_class.resolve_settings(manifest.name, {})
            overrides = {
                key: value for key, value in sorted(settings.model_dump().items()) if value != getattr(defaults, key)
            }
            spec = RunSpec(
                method=method_info.name,
                method_version=method_info.version,
                settings=settings.to_stored(),
                dataset=manifest.name,
                data_fingerprint=manifest.fingerprint,
                backbone=model_card.name,
                weights_fingerprint=model_card.fingerprint,
                preprocess=preprocess.name,
                preprocess_fingerprint=preprocess.fingerprint,
                split=str(split),
                seed=seed,
                shots=request.shots,
                stages=request.stages if stops_early else None,
                validation=request.validation,
            )
            partition = partition_cache.get_partition(spec, store, split)
            run_plans.append(RunPlan(spec, method_info, settings, overrides, store, partition, model_card, preprocess))
    return run_plans


def resolve_preprocess(name: str | None, manifest: Manifest, model_card: ModelCard) -> Preprocess:
    """Return the preprocessing for a dataset and a backbone.

    Args:
        name: One of PREPROCESS_NAMES, or None for the dataset's default. That is "paper" only with the
            backbones of published results, because it lowers accuracy.
        manifest: The dataset.
        model_card: The backbone.
    """
    use_native = manifest.preprocess == "paper" and ".augreg_" not in model_card.name
    return _get_preprocess(name or ("native" if use_native else manifest.preprocess), model_card)


def resolve_spec_backbone(spec: RunSpec) -> tuple[ModelCard, Preprocess]:
    """Return the model card and the preprocessing that match the fingerprints in `spec`."""
    fingerprint = spec.weights_fingerprint
    for model_card in find_cached_cards(fingerprint) or [resolve_by_fingerprint(spec.backbone, fingerprint)]:
        if (preprocess := _get_preprocess(spec.preprocess, model_card)).fingerprint == spec.preprocess_fingerprint:
            return model_card, preprocess
    raise CilbenchError(
        f"The preprocessing of backbone {spec.backbone} has changed since run {spec.id} was planned.\nRun it again."
    )


def resolve_methods(request: RunRequest) -> list[tuple[MethodInfo, dict[str, Any]]]:
    """Return each method in `request` with the validated subset of `request.settings` that it declares.

    Each key must be declared by at least one of the methods.
    """
    settings_by_method: dict[MethodInfo, dict[str, Any]] = {}
    valid_keys: dict[str, object] = {}
    for method_info in map(resolve_method, request.method):
        fields = method_info.method_class.settings_type.model_fields
        settings_by_method[method_info] = {key: value for key, value in request.settings.items() if key in fields}
        valid_keys |= fields
    if unknown_keys := [key for key in request.settings if key not in valid_keys]:
        hint = f"List the settings with: cilbench list {request.method[0]}"
        raise make_unknown_name_error("setting", unknown_keys[0], valid_keys, hint)
    for method_info, settings in settings_by_method.items():
        for key, value in method_info.method_class.resolve_settings("", settings).model_dump().items():
            if not isinstance(value, SettingValue):
                raise CilbenchError(
                    f"Setting '{key}' of {method_info.name} must be a number, a string or a boolean, "
                    f"got {type(value).__name__}."
                )
    return list(settings_by_method.items())


def _get_preprocess(name: str, model_card: ModelCard) -> Preprocess:
    if name not in PREPROCESS_NAMES:
        raise make_unknown_name_error("preprocessing", name, PREPROCESS_NAMES)
    if name == "paper":
        return Preprocess.from_paper_protocol(model_card.native.size)
    return model_card.native.model_copy(update={"name": name})


def _resolve_datasets(names: Sequence[str], split: Split | None) -> list[Manifest]:
    """Load the manifests of `names`, or if it is empty, of every prepared dataset that `split` is valid for."""
    if names:
        manifests = [_require_manifest(name) for name in dict.fromkeys(map(normalize_dataset_name, names))]
    else:
        manifests = [manifest for manifest in load_all_manifests().values() if manifest.name != DIGITS]
    if not manifests:
        raise CilbenchError("No dataset is prepared.\nRun `cilbench prepare cifar100`, or use --dataset digits.")
    incompatible = [manifest for manifest in manifests if split and not split.is_valid_for(len(manifest.classes))]
    if incompatible:
        class_counts = "; ".join(f"{manifest.name} has {len(manifest.classes)} classes" for manifest in incompatible)
        if names or incompatible == manifests:
            raise CilbenchError(f"Split {split} needs more classes: {class_counts}.\nChoose a smaller first stage.")
        log_message(f"Skipping datasets with too few classes for split {split}: {class_counts}")
    return [manifest for manifest in manifests if manifest not in incompatible]


def _require_manifest(name: str) -> Manifest:
    if manifest := load_manifest(name):
        return manifest
    if name == DIGITS:
        return prepare_dataset(name)
    if name in load_catalog():
        raise DatasetNotPreparedError(name)
    raise make_unknown_name_error("dataset", name, {**load_all_manifests(), **load_catalog()})
