"""User-supplied text is rendered literally in every report format.

Each property renders a report twice: with generated text, and with a placeholder in the same fields. After parsing,
the two outputs must have the same structure and differ only by that substitution.
"""

import base64
import csv
import io
import json
import re
import unicodedata
from collections import Counter
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from helpers import make_result
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.cells import cell_len

from cilbench.reports.aggregation import ResultFilter
from cilbench.reports.report import Report

PLACEHOLDER = "PLACEHOLDER"
MARKUP_FRAGMENTS = [
    *"\\`*_{}[]()<>#+-=@!|~^&%$\"',.:–±… \t\r\n\x00\x1b\x85\u2028鳥a1",
    "- ", "1. ", "**", "~~", "--", "<b>", "</td>", "<!--", "&amp;", "[a](b)", "[+1]", "[red]", ":smile:", "\x1b[31m",
    r"\input{a}", "%s",
]  # fmt: skip
user_texts = st.lists(st.sampled_from(MARKUP_FRAGMENTS) | st.characters(codec="utf-8"), min_size=1, max_size=8).map(
    "".join
)


def make_report(text):
    """Return a report with `text` in its caption, a column header, two row names, a footnote and a note."""
    results = []
    for template in (make_result(), make_result(method="lda", upper_bound=True)):
        spec_changes, result_changes = {"dataset": text, "backbone": text}, {}
        if not template.upper_bound:
            spec_changes["method"], result_changes = text, {"caveat": text, "overrides": {"key": text}}
        spec = template.spec.model_copy(update=spec_changes)
        results.append(template.model_copy(update={"spec": spec, **result_changes}))
    return Report(results, {}, {}, ResultFilter(), baseline=f"{text} key={text}")


def normalize_whitespace(text):
    return " ".join(text.split())


def substitute_placeholder(template, text):
    """Return the expected display of `template`: control characters in `text` count as whitespace."""
    printable_text = "".join(" " if unicodedata.category(character) == "Cc" else character for character in text)
    return normalize_whitespace(template.replace(PLACEHOLDER, printable_text))


class HtmlDocument(HTMLParser):
    """The start tags of a document, and the text between each pair of consecutive tags."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], [""]
        self.feed(source)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.texts.append("")

    def handle_endtag(self, tag):
        self.texts.append("")

    def handle_data(self, data):
        self.texts[-1] += data


def assert_literal_in_html(render_html, text):
    actual, template = (HtmlDocument(render_html(make_report(value))) for value in (text, PLACEHOLDER))
    assert actual.tags == template.tags
    assert list(map(normalize_whitespace, actual.texts)) == [
        substitute_placeholder(template_text, text) for template_text in template.texts
    ]


LATEX_CHARACTERS = {
    r"\textbackslash{}": "\\", r"\textasciitilde{}": "~", r"\textasciicircum{}": "^", r"\textasciigrave{}": "`",
    r"\textless{}": "<", r"\textgreater{}": ">", r"\textbar{}": "|", r"\dots{}": "…", r"$\pm$": "±", "$-$": "-",
    "{[}": "[", "{]}": "]", "{*}": "*", "{}": "", "---": "—", "--": "–", "''": "”", ",,": "„",
    **{"\\" + character: character for character in "&%$#_{}"},
}  # fmt: skip


def decode_latex(source):
    """Replace escapes and ligatures with the characters that they typeset, and label unescaped special characters."""
    pattern = "|".join(map(re.escape, LATEX_CHARACTERS)) + r"|[\\{}$&#^_%~`<>|\[\]*]"
    return re.sub(pattern, lambda match: LATEX_CHARACTERS.get(match[0], f"(special {match[0]})"), source)


def test_placeholder_occurs_in_every_table_element():
    [table] = make_report(PLACEHOLDER).build_tables()
    texts = [table.caption, table.benchmark_headers[0].text, *(row.name.text for row in table.rows)]
    assert [text.count(PLACEHOLDER) for text in texts] == [1, 1, 2, 0, 2]
    assert [note.text.count(PLACEHOLDER) for note in table.notes] == [0, 2, 0, 2]


@given(user_texts)
@example("鳥" * 20)
@example("a\u2028b")
def test_terminal_table_keeps_all_characters_and_fits_80_columns(text):
    def count_characters(output):
        return Counter("".join(output.replace("─", "").split()))  # the length of the header rule varies

    actual, template = (make_report(value).render("table") for value in (text, PLACEHOLDER))
    assert count_characters(actual) == count_characters(substitute_placeholder(template, text))
    assert max(map(cell_len, actual.split("\n"))) <= 80


@pytest.mark.parametrize("separator", ["\n", "\r", "\x85", "\u2028"])
def test_line_separator_does_not_break_terminal_row(separator):
    assert make_report(f"a{separator}b").render("table") == make_report("a b").render("table")


@given(user_texts)
@example("- a")
@example("1. a")
@example("[+1]: a '")
def test_markdown_renders_text_literally(text):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    assert_literal_in_html(lambda report: parser.render(report.render("markdown")), text)


@given(user_texts)
def test_html_table_renders_text_literally(text):
    assert_literal_in_html(Report._repr_html_, text)


@pytest.mark.filterwarnings("ignore:Glyph .* missing from font")
def test_html_page_is_self_contained_and_embeds_valid_svg():
    text = '<img src="a"> --> $^$ \x1b\uffff'
    report = make_report(text)
    page = report.render("html")
    assert report._repr_html_() in page
    urls = [url for _, attributes in HtmlDocument(page).tags for key in ("src", "href") if (url := attributes.get(key))]
    svg_files = [base64.b64decode(url.removeprefix("data:image/svg+xml;base64,"), validate=True) for url in urls]
    assert [ElementTree.fromstring(svg).tag for svg in svg_files] == ["{http://www.w3.org/2000/svg}svg"] * 2


@given(user_texts)
@example("a–-b––c")
@example("a''b,")
def test_latex_renders_text_literally(text):
    actual, template = (decode_latex(make_report(value).render("latex")) for value in (text, PLACEHOLDER))
    assert actual.count("\n") == template.count("\n")
    # Whitespace is ignored because it is stripped at the start and end of a cell.
    assert "".join(actual.split()) == "".join(substitute_placeholder(template, text).split())


@given(user_texts)
@example("\t=1+1")
def test_csv_round_trips_text_and_disables_formulas(text):
    row, _ = csv.DictReader(io.StringIO(make_report(text).render("csv"), newline=""))
    expected = f"'{text}" if re.match(r"\s*[-=+@]", text) else text
    assert [row[key] for key in ("method", "dataset", "backbone", "caveat")] == [expected] * 4
    assert (row["average"], row["last"]) == ("82.5", "75.0")


@given(user_texts)
def test_json_round_trips_text(text):
    record, _ = json.loads(make_report(text).render("json"))
    assert [record[key] for key in ("method", "dataset", "backbone", "caveat")] == [text] * 4
    assert (record["name"], record["overrides"]) == (f"{text} key={text}", {"key": text})
