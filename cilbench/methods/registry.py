"""The method registry: built-in methods, entry points of installed packages, and Python files.

Listing the methods imports none of them, so it does not import torch.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import resolve_name
from inspect import isabstract
from pathlib import Path
from typing import NamedTuple

from cilbench.errors import CilbenchError, make_unknown_name_error
from cilbench.methods.importer import import_method_file
from cilbench.methods.versions import read_version
from cilbench.source_files import MethodSources
lazy from cilbench.methods.base import AnyMethod, Method

ENTRY_POINT_GROUP = "cilbench.methods"

type MethodClass = type[AnyMethod]  # evaluated lazily; a dataclass would import torch to read a plain annotation


class RegistryEntry(NamedTuple):
    """The location of a method class, and the text that `cilbench list methods` shows for it."""

    import_path: str  # "module:Class"; a leading dot is relative to cilbench.methods
    display_name: str
    paper: str  # authors, venue and year; empty for generic baselines and entry points
    description: str

    @property
    def module_and_class(self) -> tuple[str, str]:
        """The absolute module name and the class name."""
        module_name, _, class_name = self.import_path.partition(":")
        return resolve_name(module_name.strip(), "cilbench.methods"), class_name.strip()


_APER_PAPER = "Zhou et al., IJCV 2024"
_NCPTM_PAPER = "Wei et al., AAAI 2025"

METHODS = {
    "drl": RegistryEntry(
        ".drl:DRL", "DRL", "Zhan et al., arXiv 2510.12107, 2025",
        "One gated side stream per stage, trained with Margin-CE",
    ),
    "ncptm-fm": RegistryEntry(
        ".ncptm:FullMemoryNCPTM", "NC-PTM-FM", _NCPTM_PAPER,
        "Feature compression onto an ETF; replays all stored features",
    ),
    "ncptm-cm": RegistryEntry(
        ".ncptm:ClassMemoryNCPTM", "NC-PTM-CM", _NCPTM_PAPER,
        "Feature compression onto an ETF; replays one Gaussian per class",
    ),
    "simplecil": RegistryEntry(
        ".simplecil:SimpleCIL", "SimpleCIL", _APER_PAPER,
        "Class prototypes of frozen features",
    ),
    "lda": RegistryEntry(
        ".lda:LDA", "Linear discriminant analysis", "",
        "Class means and one pooled covariance of frozen features",
    ),
    "fecam": RegistryEntry(
        ".fecam:FeCAM", "FeCAM", "Goswami et al., NeurIPS 2023",
        "Mahalanobis distance with one covariance per class",
    ),
    "ranpac": RegistryEntry(
        ".ranpac:RanPAC", "RanPAC", "McDonnell et al., NeurIPS 2023",
        "Ridge regression on a random projection",
    ),
    "aper-adapter": RegistryEntry(
        ".aper:APERAdapter", "APER with an adapter", _APER_PAPER,
        "Prototypes after first-stage tuning of an adapter",
    ),
    "aper-ssf": RegistryEntry(
        ".aper:APERSSF", "APER with SSF", _APER_PAPER,
        "Prototypes after first-stage tuning of scales and shifts",
    ),
    "aper-vpt-shallow": RegistryEntry(
        ".aper:APERShallowVPT", "APER with VPT-Shallow", _APER_PAPER,
        "Prototypes after first-stage tuning of input prompts",
    ),
    "aper-vpt-deep": RegistryEntry(
        ".aper:APERDeepVPT", "APER with VPT-Deep", _APER_PAPER,
        "Prototypes after first-stage tuning of prompts in every block",
    ),
    "aper-finetune": RegistryEntry(
        ".aper:APERFinetune", "APER with fine-tuning", _APER_PAPER,
        "Prototypes after first-stage tuning of all weights",
    ),
    "ease": RegistryEntry(
        ".ease:EASE", "EASE", "Zhou et al., CVPR 2024",
        "One adapter and prototype subspace per stage",
    ),
    "l2p": RegistryEntry(
        ".l2p:L2P", "L2P", "Wang et al., CVPR 2022",
        "Prompts selected from a shared pool",
    ),
    "dualprompt": RegistryEntry(
        ".dualprompt:DualPrompt", "DualPrompt", "Wang et al., ECCV 2022",
        "Shared prefixes and one expert prefix per stage",
    ),
    "coda-prompt": RegistryEntry(
        ".coda_prompt:CODAPrompt", "CODA-Prompt", "Smith et al., CVPR 2023",
        "Prefixes as weighted sums over a growing pool",
    ),
    "finetune": RegistryEntry(
        ".finetune:Finetune", "Finetune", "",
        "Sequential fine-tuning of all weights",
    ),
    "finetune-adapter": RegistryEntry(
        ".finetune:FinetuneAdapter", "Finetune-Adapter", "",
        "Sequential fine-tuning of one adapter",
    ),
    "lwf": RegistryEntry(
        ".lwf:LwF", "LwF", "Li and Hoiem, ECCV 2016",
        "Sequential fine-tuning with logit distillation",
    ),
    "sdc": RegistryEntry(
        ".sdc:SDC", "SDC", "Yu et al., CVPR 2020",
        "Triplet loss with drift-compensated class means",
    ),
    "joint": RegistryEntry(
        ".joint:Joint", "Joint linear probe", "",
        "Linear probe on frozen features of all classes so far",
    ),
}  # fmt: skip


@dataclass(frozen=True)
class MethodInfo:
    """A loaded method class with its identity."""

    name: str
    method_class: MethodClass
    version: int | str  # method_class.version, or the source hash of `file`
    file: Path | None = None  # None for a registered method
    legacy_version: str | None = None  # `MethodSources.legacy_version` of `file`

    def check_loadable(self, stored_version: int | str, subject: str) -> None:
        """Raise `CilbenchError` unless this method can load stored state.

        Args:
            stored_version: The method version that wrote the state.
            subject: The start of the error message, such as "The model".
        """
        if stored_version in (self.version, self.legacy_version):
            return
        prefix = f"{subject} requires {self.name} version {stored_version}"
        if isinstance(stored_version, str) or isinstance(self.version, str):
            raise CilbenchError(
                f"{prefix}, but the current version is {self.version}.\nRestore that version, or repeat the run."
            )
        if stored_version > self.version:
            raise CilbenchError(
                f"{prefix}, which is newer than the installed version {self.version}.\n"
                "Upgrade the package that provides the method."
            )
        if stored_version < (min_version := self.method_class.min_loadable_version):
            raise CilbenchError(
                f"{prefix}, but the oldest version that the installed method can load is {min_version}.\n"
                f"Install version {stored_version} of the method, or repeat the run."
            )


def list_methods() -> dict[str, RegistryEntry]:
    """Return the built-in methods and the entry points of installed packages, by name. Built-in names take priority."""
    registry = dict(METHODS)
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        if (name := entry_point.name.lower()) not in METHODS:
            package_name = entry_point.dist.name if entry_point.dist else entry_point.module
            class_name = entry_point.value.partition(":")[2].strip()
            registry[name] = RegistryEntry(entry_point.value, class_name, "", f"Provided by package {package_name}")
    return registry


def read_installed_versions(names: Iterable[str]) -> dict[str, int]:
    """Return the version of each of `names` that is registered, without importing its module."""
    unique_names = set(names)
    registry = METHODS if unique_names <= METHODS.keys() else list_methods()
    versions = {name: read_version(*registry[name].module_and_class) for name in unique_names & registry.keys()}
    return {name: version for name, version in versions.items() if version is not None}


def resolve_method(name_or_path: str) -> MethodInfo:
    """Load a method.

    Args:
        name_or_path: A registered name, or the path of a `.py` file that defines one subclass of `Method`.
    """
    if name_or_path.lower().endswith(".py"):
        return _load_method_file(Path(name_or_path).expanduser().resolve())
    return load_registered_method(name_or_path)


def load_registered_method(name: str) -> MethodInfo:
    """Import the built-in or entry-point method called `name`, which is case-insensitive."""
    key = name.strip().lower()
    if not (entry := METHODS.get(key) or list_methods().get(key)):
        hint = "See `cilbench list methods`, or specify the path of a Python file."
        raise make_unknown_name_error("method", name, list_methods(), hint)
    module_name, class_name = entry.module_and_class
    method_class = getattr(import_module(module_name), class_name)
    return MethodInfo(key, method_class, method_class.version)


def _load_method_file(path: Path) -> MethodInfo:
    if not path.is_file():
        raise CilbenchError(f"Method file not found: {path}")
    sources = MethodSources.from_file(path)
    module, version = import_method_file(sources)
    local_classes = {
        value for value in vars(module).values() if isinstance(value, type) and value.__module__ == module.__name__
    }
    # A class that is subclassed in the same file is a base class, not a second method.
    method_classes = [
        cls for cls in local_classes if issubclass(cls, Method) and local_classes.isdisjoint(cls.__subclasses__())
    ]
    if len(method_classes) != 1:
        raise CilbenchError(
            f"{path} must define exactly one subclass of cilbench.kit.Method, but has {len(method_classes)}."
        )
    [method_class] = method_classes
    if isabstract(method_class):
        missing_methods = " and ".join(sorted(method_class.__abstractmethods__))
        raise CilbenchError(f"{method_class.__name__} in {path} does not implement {missing_methods}.")
    return MethodInfo(path.name.lower(), method_class, version, path, sources.legacy_version)
