"""Rendering a report as a self-contained HTML page with embedded SVG figures."""

import base64
import html
from collections.abc import Sequence
from itertools import batched

from cilbench.reports import plots
from cilbench.reports.aggregation import RunGroup
from cilbench.reports.markup import render_html_table
from cilbench.reports.plots.figure import MAX_SUBPLOTS
from cilbench.reports.tables import Table
from cilbench.results.metrics import METRICS

STYLESHEET = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1a1a1a; background: white; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem }
h2 { font-size: 1rem; margin: 2.5rem 0 .6rem }
.scroll { overflow-x: auto; margin-bottom: .6rem }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
thead { border-bottom: 1px solid }
th, td { padding: .25rem .6rem; text-align: right }
td { white-space: nowrap }
th[colspan] { text-align: center }
th[scope=row], th[rowspan] { text-align: left }
th[scope=row] { font-weight: normal }
tbody tr:nth-child(even) { background: #f5f5f5 }
.note { font-size: .85rem; color: #555; margin: .15rem 0 }
img { max-width: 100%; margin: 1.2rem 1.2rem 0 0; vertical-align: top; break-inside: avoid }
@media print { body { font-size: 7pt; margin: 0 } .scroll { overflow: visible } th, td { padding: .1rem .25rem } }
"""


def render_page(tables: Sequence[Table], groups_by_table: Sequence[Sequence[RunGroup]]) -> str:
    """Render a complete HTML document.

    Args:
        tables: The tables, one per section.
        groups_by_table: The run groups of each table, which are plotted below it.
    """
    sections = [
        render_html_table(table) + _render_figures(groups)
        for table, groups in zip(tables, groups_by_table, strict=True)
    ]
    return "\n".join([
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>Class-incremental accuracy</title><style>{STYLESHEET}</style></head><body>",
        "<h1>Class-incremental accuracy</h1>",
        "<p>Ā is the mean accuracy over all stages and A<sub>T</sub> is the accuracy after the last stage, in percent. "
        "The best result is bold and the second best is underlined.</p>",
        *sections,
        "</body></html>",
    ])  # fmt: skip


def _render_figures(groups: Sequence[RunGroup]) -> str:
    benchmarks, image_tags = sorted({group.benchmark for group in groups}, key=str), []
    for benchmark_batch in batched(benchmarks, MAX_SUBPLOTS, strict=False):
        plotted_groups = [group for group in groups if group.benchmark in benchmark_batch]
        figures = {
            "Accuracy by stage": plots.plot_curves(plotted_groups),
            "Accuracy against parameters": plots.plot_cost(plotted_groups, METRICS["last"], METRICS["parameters"]),
        }
        for alt_text, figure in figures.items():
            encoded_svg = base64.b64encode(plots.render_figure(figure, "svg")).decode()
            image_tags.append(f'\n<img alt="{html.escape(alt_text)}" src="data:image/svg+xml;base64,{encoded_svg}">')
    return "".join(image_tags)
