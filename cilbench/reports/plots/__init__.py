"""Publication-quality matplotlib figures. They are created without pyplot, so they need no display."""

from cilbench.reports.plots.accuracy import plot_cost, plot_curves, plot_matrix, plot_sweep
from cilbench.reports.plots.features import plot_tsne
from cilbench.reports.plots.figure import get_figure_format, render_figure, save_figure

__all__ = [
    "get_figure_format", "plot_cost", "plot_curves", "plot_matrix", "plot_sweep", "plot_tsne", "render_figure",
    "save_figure",
]  # fmt: skip
