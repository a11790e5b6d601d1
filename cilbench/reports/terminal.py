"""Rendering tables for a terminal with Rich."""

from collections.abc import Iterator
from textwrap import wrap

from rich import box
from rich.cells import cell_len
from rich.console import RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from cilbench.progress import sanitize_text
from cilbench.reports.tables import Cell, Table

STYLE_BY_RANK = {1: "bold", 2: "underline", None: ""}
COLUMN_GAP = 2
MAX_NAME_WIDTH = 28

ColumnGroup = list[int]  # the indices of adjacent columns under one benchmark header


def render_table(table: Table, max_width: int) -> Iterator[RenderableType]:
    """Yield the caption, the grid and the notes of a table.

    Args:
        table: The table to render.
        max_width: The terminal width in characters. Columns that do not fit continue in another grid below.
    """
    yield _make_text(table.caption, "bold")
    row_names = [Text.assemble("  " if row.kind == "difference" else "", _format_cell(row.name)) for row in table.rows]
    name_width = min(MAX_NAME_WIDTH, max(len("Method"), *(name.cell_len for name in row_names)))
    headers = [header for header in table.benchmark_headers for _ in table.metric_headers]
    columns = [
        [Text(metric_header), *(_format_cell(row.cells[column_index]) for row in table.rows)]
        for column_index, metric_header in enumerate(table.metric_headers * len(table.benchmark_headers))
    ]
    widths = [max(cell.cell_len for cell in column) for column in columns]
    for page in _paginate_columns(widths, len(table.metric_headers), headers, max_width - name_width):
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, COLUMN_GAP - 1))
        grid.add_column("Method", width=name_width, overflow="fold")
        for group in page:
            group_width = _measure_group_width(widths, group, headers)
            header_lines = [*_wrap_header(headers[group[0]], group_width), _format_line(columns, widths, group, 0)]
            # `wrap` counts characters, so a header line with double-width characters can exceed `group_width`.
            grid.add_column(Text("\n").join(header_lines), justify="right", width=group_width, overflow="fold")
        for line_index, (row, name) in enumerate(zip(table.rows, row_names, strict=True), 1):
            lines = [_format_line(columns, widths, group, line_index) for group in page]
            grid.add_row(name, *lines, style=None if row.kind == "measured" else "italic")
        yield Text()
        yield grid
    if table.notes:
        yield Text()
    for note in table.notes:
        yield _make_text(f"({note.marker}) {note.text}" if note.marker else note.text, "dim")


def _paginate_columns(
    widths: list[int], metric_count: int, headers: list[Cell], max_width: int
) -> Iterator[list[ColumnGroup]]:
    """Group the columns by benchmark, and yield as many groups at a time as fit in `max_width`."""

    def measure_page_width(page: list[ColumnGroup]) -> int:
        return sum(_measure_group_width(widths, group, headers) + COLUMN_GAP for group in page)

    groups: list[ColumnGroup] = []
    for column_index in range(len(widths)):
        if column_index % metric_count and measure_page_width([[*groups[-1], column_index]]) <= max_width:
            groups[-1].append(column_index)
        else:
            groups.append([column_index])
    page: list[ColumnGroup] = []
    for group in groups:
        if page and measure_page_width([*page, group]) > max_width:
            yield page
            page = []
        page.append(group)
    yield page


def _measure_group_width(widths: list[int], group: ColumnGroup, headers: list[Cell]) -> int:
    max_word_width = max(map(cell_len, _format_cell(headers[group[0]]).plain.split()))
    return max(sum(widths[index] + COLUMN_GAP for index in group), min(max_word_width, MAX_NAME_WIDTH))


def _wrap_header(header: Cell, width: int) -> list[Text]:
    return [Text(line) for line in wrap(_format_cell(header).plain, width, break_on_hyphens=False)]


def _format_line(columns: list[list[Text]], widths: list[int], group: ColumnGroup, line_index: int) -> Text:
    """Join the right-aligned cells of `group` in one line. Line 0 holds the metric headers."""
    cells = ((columns[index][line_index], widths[index]) for index in group)
    return Text(" " * COLUMN_GAP).join(Text(" " * (width - cell.cell_len)) + cell for cell, width in cells)


def _format_cell(cell: Cell) -> Text:
    markers = f" ({','.join(cell.footnote_markers)})" if cell.footnote_markers else ""
    return Text.assemble(_make_text(cell.text or "–", STYLE_BY_RANK[cell.rank]), (markers, "dim"))


def _make_text(text: str, style: str) -> Text:
    return Text(" ".join(sanitize_text(text).splitlines()), style)
