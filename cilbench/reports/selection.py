"""Hyperparameter selection from validation runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from cilbench.results.naming import format_setting
from cilbench.results.schema import Result, SettingValue

Candidate = tuple[tuple[str, SettingValue], ...]  # the swept settings as sorted (key, value) pairs
AccuracyByTrial = dict[str, float]  # a trial is a RunSpec without its settings, as JSON


@dataclass(frozen=True)
class BestSettings:
    """The swept settings with the highest validation accuracy for one method and backbone."""

    method: str
    backbone: str
    settings: dict[str, SettingValue]  # as specified in the grid
    average: float  # Ā, averaged over datasets, splits and seeds
    candidates: int  # number of setting combinations compared

    def __str__(self) -> str:
        options = " ".join(f"--set {key}={format_setting(value)}" for key, value in self.settings.items())
        return (
            f"Best of {self.candidates} for {self.method} on {self.backbone}, "
            f"with a validation Ā of {self.average:.2f}: {options or 'the default settings'}"
        )


def select_best_settings(runs: Iterable[tuple[Result, Mapping[str, SettingValue]]]) -> list[BestSettings]:
    """Select the best settings for each method and backbone.

    Args:
        runs: Pairs of a result and the settings that the grid specified for it. Its other settings may depend on the
            benchmark. Results that were evaluated on the test set are ignored.
    """
    accuracies: dict[tuple[str, str], dict[Candidate, AccuracyByTrial]] = defaultdict(lambda: defaultdict(dict))
    for result, swept_settings in runs:
        if (spec := result.spec).validation:
            candidate, trial = tuple(sorted(swept_settings.items())), spec.model_dump_json(exclude={"settings"})
            accuracies[spec.method, spec.backbone][candidate][trial] = result.average
    return [_select_best(method, backbone, candidates) for (method, backbone), candidates in accuracies.items()]


def _select_best(method: str, backbone: str, candidates: dict[Candidate, AccuracyByTrial]) -> BestSettings:
    """Compare only the candidates with the largest set of trials: failing a difficult trial would raise the mean."""
    required_trials = max(candidates.values(), key=len).keys()
    means = {
        candidate: fmean(accuracies.values())
        for candidate, accuracies in candidates.items()
        if accuracies.keys() == required_trials
    }
    best_candidate = max(means, key=means.__getitem__)
    return BestSettings(method, backbone, dict(best_candidate), means[best_candidate], len(means))
