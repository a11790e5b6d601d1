"""Rendering tables as Markdown, LaTeX and HTML. All text is escaped, so names are never interpreted as markup."""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched

lazy from tabulate import tabulate

from cilbench.progress import sanitize_text
from cilbench.reports.tables import Cell, Row, Table

PAGE_WIDTH = 120  # characters of numeric cells; fits seven benchmarks without standard deviations, or four with them
ROWS_PER_PAGE = 50


@dataclass(frozen=True)
class Dialect:
    """The escaping function of a markup language, and its text styles as `%s` templates."""

    escape_text: Callable[[str], str]
    bold: str
    underline: str
    superscript: str
    italic: str

    def format_text(self, text: str) -> str:
        """Replace the control characters in `text` and escape the rest."""
        return self.escape_text(sanitize_text(text))

    def format_cell(self, cell: Cell) -> str:
        """Format the text of `cell` in the style of its rank, followed by its footnote markers."""
        text = {1: self.bold, 2: self.underline, None: "%s"}[cell.rank] % self.format_text(cell.text or "–")
        return text + (self.superscript % ",".join(cell.footnote_markers) if cell.footnote_markers else "")

    def format_row(self, row: Row) -> list[str]:
        """Format the name and the cells of `row`. The name of a published or difference row is italic."""
        name = self.format_cell(row.name)
        return [name if row.kind == "measured" else self.italic % name, *map(self.format_cell, row.cells)]

    def format_notes(self, table: Table) -> list[str]:
        """Format each note of `table`, preceded by its marker."""
        return [
            (self.superscript % note.marker + " " if note.marker else "") + self.format_text(note.text)
            for note in table.notes
        ]


_MARKDOWN_SPECIAL_PATTERN = re.compile(
    r"""
    [\\`*<>|\#~&$]
    | (?<![^\W_])_ | _(?![^\W_])        # an underscore, unless it is inside a word
    | \[(?![+-][\d.]+,\ [+-][\d.]+\]$)  # an opening bracket, unless it starts a trailing confidence interval
    | ^[-+](?=\ )                       # a bullet list marker
    """,
    re.VERBOSE,
)


def _escape_markdown(text: str) -> str:
    escaped = _MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)  # an ordered list marker


_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"±": r"$\pm$", "–": "--", "…": r"\dots{}"}
)
_LATEX_METRIC_SYMBOLS = {"Ā": r"$\bar{\mathcal{A}}$", "A_T": r"$\mathcal{A}_T$"}


def _escape_latex(text: str) -> str:
    # "{}" breaks the ligatures of consecutive dashes, apostrophes and commas. NUL marks its position until the
    # braces in `text` are escaped; `sanitize_text` has removed any other NUL.
    marked = re.sub(r"[-–](?=[-–])|'(?=')|,(?=,)", "\\g<0>\0", " ".join(text.split()))
    escaped = marked.translate(_LATEX_ESCAPES).replace("\0", "{}")
    return re.sub(r"(?<![\w}-])-(?=\d)", "$-$", escaped)  # the sign of a negative number


MARKDOWN = Dialect(_escape_markdown, "**%s**", "<u>%s</u>", "<sup>%s</sup>", "<i>%s</i>")
LATEX = Dialect(_escape_latex, r"\textbf{%s}", r"\underline{%s}", r"\textsuperscript{%s}", r"\textit{%s}")
HTML = Dialect(html.escape, "<b>%s</b>", "<u>%s</u>", "<sup>%s</sup>", "<i>%s</i>")


def render_markdown(table: Table) -> str:
    """Render `table` as GitHub Flavored Markdown: a caption, a pipe table and one paragraph per note."""
    headers = [
        f"{MARKDOWN.format_cell(benchmark_header)} {metric_header}"
        for benchmark_header in table.benchmark_headers
        for metric_header in table.metric_headers
    ]
    rows = [MARKDOWN.format_row(row) for row in table.rows]
    alignments = ["left"] + ["right"] * len(headers)
    grid = tabulate(rows, ["Method", *headers], "pipe", disable_numparse=True, colalign=alignments)
    return "\n\n".join([MARKDOWN.format_text(table.caption), grid, *MARKDOWN.format_notes(table)])


def render_latex(table: Table) -> str:
    """Render `table` as `table*` floats, scaled down to the line width if necessary. Requires booktabs and graphicx."""
    subtables = table.split_by_width(PAGE_WIDTH)
    subtables_per_float = max(1, ROWS_PER_PAGE // (len(table.rows) + 3))
    return "\n\n".join(_render_float(table, batch) for batch in batched(subtables, subtables_per_float, strict=False))


def _render_float(table: Table, subtables: tuple[Table, ...]) -> str:
    return "\n".join([
        r"% \usepackage{booktabs,graphicx}",
        r"\begin{table*}[t]",
        r"\centering\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{LATEX.format_text(table.caption)}.}}\smallskip",
        "\n\\par\\medskip\n".join(map(_render_tabular, subtables)),
        r"\par\smallskip",
        *(rf"{{\footnotesize\raggedright {note}\par}}" for note in LATEX.format_notes(table)),
        r"\end{table*}",
    ])  # fmt: skip


def _render_tabular(table: Table) -> str:
    metric_count, benchmark_count = len(table.metric_headers), len(table.benchmark_headers)
    benchmark_headers = [
        rf"\multicolumn{{{metric_count}}}{{c}}{{{LATEX.format_cell(header)}}}" for header in table.benchmark_headers
    ]
    header_rules = [
        rf"\cmidrule(lr){{{2 + index * metric_count}-{1 + (index + 1) * metric_count}}}"
        for index in range(benchmark_count)
    ]
    metric_headers = [_LATEX_METRIC_SYMBOLS.get(header, header) for header in table.metric_headers]
    return "\n".join([
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\footnotesize",
        rf"\begin{{tabular}}{{l{'r' * metric_count * benchmark_count}}}",
        r"\toprule",
        _format_latex_row(["", *benchmark_headers]),
        " ".join(header_rules),
        _format_latex_row(["Method", *metric_headers * benchmark_count]),
        r"\midrule",
        *(_format_latex_row(LATEX.format_row(row)) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ])  # fmt: skip


def _format_latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def render_html_table(table: Table) -> str:
    """Render `table` as an HTML fragment: a heading, one or more `<table>` elements and one paragraph per note."""
    grids = map(_render_html_grid, table.split_by_width(PAGE_WIDTH))
    notes = (f'<p class="note">{note}</p>' for note in HTML.format_notes(table))
    return "\n".join([f"<h2>{HTML.format_text(table.caption)}</h2>", *grids, *notes])


def _render_html_grid(table: Table) -> str:
    benchmark_headers = "".join(
        f'<th colspan="{len(table.metric_headers)}" scope="colgroup">{HTML.format_cell(header)}</th>'
        for header in table.benchmark_headers
    )
    metric_headers = "".join(
        f'<th scope="col">{header.replace("A_T", "A<sub>T</sub>")}</th>'
        for header in table.metric_headers * len(table.benchmark_headers)
    )
    rows = [
        f'<tr><th scope="row">{name}</th>{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'
        for name, *cells in map(HTML.format_row, table.rows)
    ]
    return "\n".join([
        '<div class="scroll"><table>',
        f'<thead><tr><th rowspan="2">Method</th>{benchmark_headers}</tr><tr>{metric_headers}</tr></thead>',
        "<tbody>", *rows, "</tbody></table></div>",
    ])  # fmt: skip
