"""Reading and writing result files: one JSON file per run, named after the run id."""

from pathlib import Path

from pydantic import ValidationError

from cilbench.errors import CilbenchError, check_format_version, format_truncated_list, make_unknown_name_error
from cilbench.filesystem import write_atomic
from cilbench.progress import log_message
from cilbench.results.schema import FORMAT_VERSION, Result

DEFAULT_RESULTS_DIRECTORY = Path("results/runs")


class CorruptResultError(CilbenchError):
    """A file is not valid JSON, or does not match the result schema."""


def get_result_path(run_id: str, results_directory: Path) -> Path:
    """Return the path of the result file of `run_id` in `results_directory`."""
    return results_directory / f"{run_id}.json"


def save_result(result: Result, results_directory: Path) -> None:
    """Write `result` atomically to its file in `results_directory`."""
    write_atomic(get_result_path(result.id, results_directory), result.model_dump_json() + "\n")


def load_result(path: Path) -> Result:
    """Read and validate one result file.

    Args:
        path: The JSON file.

    Raises:
        CorruptResultError: The content fails validation.
        CilbenchError: The file has a newer format version.
    """
    content = path.read_bytes()
    try:
        return Result.model_validate_json(content)
    except ValidationError as error:
        check_format_version(path, content, FORMAT_VERSION)
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        details = f"{field_path}: {first_error['msg']}" if field_path else first_error["msg"]
        raise CorruptResultError(f"{path} is corrupt or is not a result file ({details}).") from error


def find_result(run: str | Path, results_directory: Path) -> Result:
    """Load the result of one run.

    Args:
        run: The path of a result file, a run id, or a unique prefix or suffix of a run id.
        results_directory: The directory that is searched recursively for the run id.
    """
    if (path := Path(run).expanduser()).is_file():
        return load_result(path)
    paths_by_id = {path.stem: path for path in _list_result_files(results_directory)}
    matching_ids = [run_id for run_id in paths_by_id if run_id.startswith(str(run)) or run_id.endswith(str(run))]
    if not matching_ids:
        hint = f"`cilbench list runs` shows the run ids in {results_directory}."
        raise make_unknown_name_error("run", str(run), paths_by_id, hint)
    if len(matching_ids) > 1:
        raise CilbenchError(
            f"{len(matching_ids)} runs match '{run}': {format_truncated_list(matching_ids, 3)}.\n"
            "Specify the full run id."
        )
    return load_result(paths_by_id[matching_ids[0]])


def load_results(folder: str | Path = DEFAULT_RESULTS_DIRECTORY) -> list[Result]:
    """Load all result files in a directory. An unreadable file is skipped with a warning on stderr.

    Args:
        folder: The results directory, which is searched recursively.

    Returns:
        The results, sorted by path.
    """
    results = []
    for path in _list_result_files(Path(folder)):
        try:
            results.append(load_result(path))
        except (CilbenchError, OSError) as error:
            log_message(f"Skipped: {error}", "yellow")
    return results


def _list_result_files(results_directory: Path) -> list[Path]:
    return sorted(results_directory.expanduser().rglob("[!.]*.json"))
