"""Styles, subplot layout and file output shared by all figures."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from math import ceil
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cilbench.errors import CilbenchError, make_unknown_name_error
from cilbench.filesystem import check_output_file, write_atomic
from cilbench.progress import sanitize_text

FIGURE_FORMATS = ("png", "pdf", "svg")
SUBPLOT_SIZE = 3.4, 2.7  # inches; the width of one column of a two-column paper
MAX_SUBPLOTS = 24

# The Okabe-Ito palette without yellow, which has low contrast in print. Markers and dash patterns cycle with
# different periods than the colors, so that series are also distinguishable in grayscale.
COLORS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
MARKERS = "os^DvPX*<>h"
DASH_PATTERNS = "-", "--", ":", "-."

RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "figure.titlesize": 7,
    "legend.fontsize": 7,
    "legend.columnspacing": 1.2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.9",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "text.parse_math": False,  # dollar signs in names must not start mathtext
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts
    "svg.hashsalt": "cilbench",
}

LineStyle = dict[str, Any]  # keyword arguments of Line2D


def assign_line_styles(names: Iterable[str], **shared_properties: object) -> dict[str, LineStyle]:
    """Assign a color, a marker and a dash pattern to each series.

    Args:
        names: The series names. Duplicates share a style.
        **shared_properties: `Line2D` properties that are set in every style.
    """
    return {
        name: {
            "color": COLORS[index % len(COLORS)],
            "marker": MARKERS[index % len(MARKERS)],
            "linestyle": DASH_PATTERNS[index // len(COLORS) % len(DASH_PATTERNS)],
            **shared_properties,
        }
        for index, name in enumerate(dict.fromkeys(names))
    }


@contextmanager
def create_subplots(
    titles: Sequence[str],
    caption: str = "",
    legend: Mapping[str, LineStyle] | None = None,
    subplot_size: tuple[float, float] = SUBPLOT_SIZE,
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a figure and its subplots, with `RC_PARAMS` applied until the context exits.

    Args:
        titles: The title of each subplot; at most `MAX_SUBPLOTS`.
        caption: Text above all subplots.
        legend: The style of each label in a shared legend, which is added below the subplots on exit.
        subplot_size: The width and height of one subplot, in inches.
    """
    if len(titles) > MAX_SUBPLOTS:
        raise CilbenchError(
            f"The figure would have {len(titles)} subplots; the maximum is {MAX_SUBPLOTS}.\n"
            "Select fewer results with --method, --dataset, --split or --backbone."
        )
    subplot_width, subplot_height = subplot_size
    column_count = 2 if len(titles) == 4 else min(len(titles), 3)
    row_count, figure_width = ceil(len(titles) / column_count), column_count * subplot_width
    # The factors 13, 14 and 17 are characters per inch at the font size of each kind of text.
    titles = [_wrap_text(title, int(13 * subplot_width)) for title in titles]
    labels = [_wrap_text(label, int(14 * figure_width)) for label in legend or ()]
    caption = _wrap_text(caption, int(17 * figure_width))
    max_label_length = max((len(line) for label in labels for line in label.splitlines()), default=1)
    legend_column_count = max(1, int(figure_width / (0.42 + 0.058 * max_label_length)))
    legend_line_count = ceil(sum(label.count("\n") + 1 for label in labels) / legend_column_count)
    title_line_count = row_count * max(title.count("\n") for title in titles)
    extra_line_count = legend_line_count + len(caption.splitlines()) + title_line_count
    with matplotlib.rc_context(RC_PARAMS):
        figure = Figure((figure_width, row_count * subplot_height + 0.16 * extra_line_count), layout="constrained")
        if caption:
            figure.suptitle(caption, color="0.35")
        subplots = [
            figure.add_subplot(row_count, column_count, index, title=title) for index, title in enumerate(titles, 1)
        ]
        yield figure, subplots
        if legend:
            handles = [Line2D([], [], **line_style) for line_style in legend.values()]
            figure.legend(handles, labels, loc="outside lower center", ncols=legend_column_count)


def sanitize_label(text: str) -> str:
    """Replace the characters of `text` that XML forbids, which would make an SVG file invalid."""
    return re.sub(r"[\ufffe\uffff]", " ", sanitize_text(text))


def _wrap_text(text: str, width: int) -> str:
    return fill(sanitize_label(text), width)


def render_figure(figure: Figure, format: str) -> bytes:
    """Return the file content of `figure` in `format`, one of `FIGURE_FORMATS`."""
    buffer = BytesIO()
    with matplotlib.rc_context(RC_PARAMS):
        figure.savefig(buffer, format=format, dpi=200)
    return buffer.getvalue()


def get_figure_format(path: Path) -> str:
    """Return the format that the extension of `path` specifies. Raises if it is not one of `FIGURE_FORMATS`."""
    if (format := path.suffix.lower().removeprefix(".")) not in FIGURE_FORMATS:
        raise make_unknown_name_error("figure format", format, FIGURE_FORMATS)
    return format


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically to `path`, in the format that its extension specifies."""
    check_output_file(path)
    write_atomic(path, render_figure(figure, get_figure_format(path)))
