"""The `export`, `predict` and `learn` commands."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cilbench import api
from cilbench.cli.options import DeviceOption, PrecisionOption, ResultsOption, build_table, get_stdout_console
from cilbench.errors import format_truncated_list, make_unknown_name_error
from cilbench.progress import sanitize_text
from cilbench.reports.records import render_csv
from cilbench.results.io import DEFAULT_RESULTS_DIRECTORY

PREDICTION_FORMATS = ("table", "csv", "json")

ModelFileArgument = Annotated[Path, Argument(metavar="FILE", help="A model file written by `cilbench export`.")]
BackboneFileOption = Annotated[
    str | None, Option(metavar="FILE", help="Backbone weights, if the model was trained with a local weights file.")
]
MethodFileOption = Annotated[
    str | None, Option(metavar="FILE", help="The method's Python file, if it is a custom method.")
]


def export(
    run: Annotated[str, Argument(help="A result file, or a run id from `cilbench list runs`.")],
    output: Annotated[Path, Option(metavar="FILE", help="The safetensors file to write.")],
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
) -> None:
    """Export the model of a finished run to a safetensors file."""
    print(api.export(run, output, results=results))


def predict(
    model: ModelFileArgument,
    images: Annotated[list[Path], Argument(metavar="IMAGES...", help="Image files or directories of images.")],
    top: Annotated[int, Option(metavar="N", help="Number of top-scoring classes to print per image.")] = 1,
    format: Annotated[str, Option(metavar="|".join(PREDICTION_FORMATS), help="Output format.")] = "table",
    backbone: BackboneFileOption = None,
    method: MethodFileOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Classify images with a saved model."""
    if format not in PREDICTION_FORMATS:
        raise make_unknown_name_error("format", format, PREDICTION_FORMATS)
    predictions = api.predict(
        model, images, top=top, backbone=backbone, method=method, device=device, precision=precision
    )
    if format == "table":
        rows = [
            (prediction.path if prediction.rank == 1 else "", prediction.label, f"{prediction.score:.4f}")
            for prediction in predictions
        ]
        get_stdout_console().print(build_table(["Image", "Label", "Score"], rows))
    else:
        records = [prediction._asdict() for prediction in predictions]
        print(render_csv(records) if format == "csv" else json.dumps(records, indent=1))


def learn(
    model: ModelFileArgument,
    path: Annotated[
        Path, Option("--from", metavar="PATH", help="Images of the new classes, in any format that `prepare` reads.")
    ],
    output: Annotated[Path | None, Option(metavar="FILE", help="Output file. Default: overwrite the model.")] = None,
    backbone: BackboneFileOption = None,
    method: MethodFileOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Add classes to a saved model by training one more stage."""
    class_names = api.learn(
        model, path, output=output, backbone=backbone, method=method, device=device, precision=precision
    )
    get_stdout_console().print(
        sanitize_text(f"Added classes to {output or model}: {format_truncated_list(class_names)}")
    )
