"""Public functions that export a model, classify images with it, and add classes to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cilbench.errors import CilbenchError
from cilbench.filesystem import acquire_lock
from cilbench.results.io import DEFAULT_RESULTS_DIRECTORY, find_result
from cilbench.results.schema import Result
lazy from cilbench.experiment.exported_model import ExportedModel, Prediction, check_output_path, export_model
lazy from cilbench.runtime.device import Runtime, preserve_rng_state

PathLike = str | Path


def export(run: PathLike | Result, output: PathLike, *, results: PathLike = DEFAULT_RESULTS_DIRECTORY) -> Path:
    """Write the model of a finished run, and return the path of the file.

    Args:
        run: A result, the path of a result file, or a run id.
        output: The model file to write, with the extension .safetensors.
        results: The directory in which a run id is looked up.
    """
    result = run if isinstance(run, Result) else find_result(run, Path(results))
    output_path = Path(output).expanduser()
    export_model(result, output_path)
    return output_path


def predict(
    model: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    top: int = 1,
    backbone: PathLike | None = None,
    method: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> list[Prediction]:
    """Classify images with an exported model. The scores are on the method's scale, and are not probabilities.

    Args:
        model: The model file.
        images: Image files, or directories to search for them.
        top: The maximum number of predictions per image.
        backbone: The weights file, if the model was trained from a local one that is no longer cached.
        method: The Python file, if the model's method is not registered.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
    """
    if top < 1:
        raise CilbenchError(f"--top must be at least 1, got {top}.")
    paths = [Path(path).expanduser() for path in ([images] if isinstance(images, PathLike) else images)]
    with _load_model(model, backbone, method, device, precision) as exported_model:
        return exported_model.predict(paths, top) if paths else []


def learn(
    model: PathLike,
    path: PathLike,
    *,
    output: PathLike | None = None,
    backbone: PathLike | None = None,
    method: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> list[str]:
    """Add classes to an exported model as one more stage, and return their names.

    Args:
        model: The model file.
        path: The labeled training images of the new classes.
        output: The model file to write. Defaults to overwriting `model`.
        backbone: The weights file, if the model was trained from a local one that is no longer cached.
        method: The Python file, if the model's method is not registered.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
    """
    output_path = Path(output or model).expanduser()
    with (
        # Lock the output path: concurrent calls would overwrite each other's stage.
        acquire_lock("learn", str(output_path.resolve()), description=f"adding classes to {output_path}"),
        _load_model(model, backbone, method, device, precision) as exported_model,
    ):
        check_output_path(output_path, exported_model.metadata)
        new_class_names = exported_model.learn(Path(path).expanduser())
        exported_model.save(output_path)
    return new_class_names


@contextmanager
def _load_model(
    model: PathLike, backbone: PathLike | None, method: PathLike | None, device: str, precision: str
) -> Iterator[ExportedModel]:
    """Yield the model, and restore the caller's RNG state on exit."""
    overrides = (str(path) if path else None for path in (backbone, method))
    with preserve_rng_state():
        yield ExportedModel.load(Path(model).expanduser(), Runtime.from_options(device, precision), *overrides)
