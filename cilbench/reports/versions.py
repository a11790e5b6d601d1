"""Detecting results that are out of date because their method or dataset has changed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from cilbench.results.schema import Result
from cilbench.source_files import MethodSources


class VersionIndex:
    """The current version of each dataset, registered method and method file.

    Args:
        results: The results, oldest first. They supply the versions of datasets and methods that are not installed.
        data_fingerprints: The fingerprint of each prepared dataset, by name.
        installed_versions: The version of each installed method, by name. The current version of a method is the
            highest in `installed_versions` and `results`.
    """

    def __init__(
        self, results: Sequence[Result], data_fingerprints: Mapping[str, str], installed_versions: Mapping[str, int]
    ) -> None:
        specs = [result.spec for result in results]
        self._data_fingerprints = {spec.dataset: spec.data_fingerprint for spec in specs} | dict(data_fingerprints)
        versions = [(spec.method_version, spec.method) for spec in specs if isinstance(spec.method_version, int)]
        versions += [(version, method) for method, version in installed_versions.items()]
        self._method_versions = {method: version for version, method in sorted(versions)}
        names_by_path = {result.method_file: result.spec.method for result in results if result.method_file}
        self._sources_by_path = {
            path: MethodSources.from_file(Path(path)) for path in names_by_path if Path(path).is_file()
        }
        self._hashes_by_name: dict[str, set[str]] = defaultdict(set)
        for path, sources in self._sources_by_path.items():
            self._hashes_by_name[names_by_path[path]].add(sources.version)

    def get_display_name(self, result: Result) -> str:
        """Return the method name of `result`, or its file path if files with different content share that name."""
        return str(result.method_file) if len(self._hashes_by_name[result.spec.method]) > 1 else result.spec.method

    def get_stale_reason(self, result: Result) -> str:
        """Return why `result` is out of date, or an empty string if it is current."""
        spec = result.spec
        if spec.data_fingerprint != self._data_fingerprints[spec.dataset]:
            return f"dataset {spec.dataset} has changed since the run"
        if result.method_file:
            sources = self._sources_by_path.get(result.method_file)
            is_current = sources is None or sources.matches_version(spec.method_version)
        else:
            is_current = self._method_versions.get(spec.method) in (None, spec.method_version)
        return "" if is_current else f"{spec.method} has changed since the run"

    def get_recency_key(self, result: Result) -> tuple[bool, int, datetime]:
        """Return a sort key that orders by whether `result` is current, then by method version, then by finish time."""
        version = result.spec.method_version
        return not self.get_stale_reason(result), version if isinstance(version, int) else 0, result.finished
