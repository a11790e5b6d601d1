"""Options and output functions shared by several commands."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from cilbench.progress import sanitize_text

BackboneOption = Annotated[
    str, Option(metavar="NAME", help="in21k, in1k, small, tiny, the timm name of a ViT, or a weights file.")
]
PreprocessOption = Annotated[
    str | None,
    Option(
        metavar="paper|native|light",
        help="Default: paper for the benchmarks on augreg ViTs, otherwise native. light is native with mild crops"
        " and no flips.",
    ),
]
DeviceOption = Annotated[
    str, Option(metavar="NAME", help="auto, cpu, mps, cuda or cuda:N. auto prefers CUDA, then MPS, then the CPU.")
]
PrecisionOption = Annotated[
    str, Option(metavar="auto|bf16|fp16|fp32", help="auto selects the fastest precision that the device supports.")
]
ResultsOption = Annotated[Path, Option(metavar="DIR", help="Directory of result files.")]
ForceOption = Annotated[bool, Option("--force", help="Run from scratch even if a result exists.")]


def get_stdout_console() -> Console:
    """Return a console on stdout that prints strings literally, without Rich markup, highlighting or emoji codes."""
    return Console(markup=False, highlight=False, emoji=False)


def build_table(headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> Table:
    """Build a Rich table whose cells are literal text.

    Args:
        headers: The column headers.
        rows: The cells of each row. They are converted with `str`, and control characters are replaced.
        caption: Text below the table.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption=Text(caption), caption_justify="left")
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(sanitize_text(str(cell))) for cell in row))
    return table
