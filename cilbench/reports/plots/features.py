"""The t-SNE plot of test features."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
lazy from sklearn.manifold import TSNE

from cilbench.errors import CilbenchError
from cilbench.reports.plots.figure import assign_line_styles, create_subplots

MIN_IMAGE_COUNT = 5
MAX_LEGEND_CLASSES = 40


def plot_tsne(features: np.ndarray, labels: np.ndarray, class_names: Sequence[str], title: str) -> Figure:
    """Plot a 2D t-SNE embedding. It uses cosine distance, because most methods classify by cosine similarity.

    Args:
        features: [N, D], one row per image.
        labels: [N], indices into `class_names`.
        class_names: The legend labels. The legend is omitted if there are more than `MAX_LEGEND_CLASSES`.
        title: The plot title.
    """
    if len(features) < MIN_IMAGE_COUNT:
        raise CilbenchError(
            f"t-SNE requires at least {MIN_IMAGE_COUNT} test images, but the selected classes have {len(features)}."
        )
    points = TSNE(perplexity=min(30, (len(features) - 1) / 3), metric="cosine", random_state=0).fit_transform(features)
    line_styles = assign_line_styles(class_names, linestyle="")
    legend = line_styles if len(class_names) <= MAX_LEGEND_CLASSES else None
    with create_subplots([title], legend=legend, subplot_size=(4.6, 4.2)) as (figure, [axes]):
        for label, line_style in enumerate(line_styles.values()):
            axes.plot(*points[labels == label].T, markersize=3.5, markeredgewidth=0, alpha=0.8, **line_style)
        axes.set_axis_off()
    return figure
