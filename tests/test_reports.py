"""Aggregation, ranking and layout of reports, and the `report` and `list methods` commands."""

import json
import re
from itertools import product
from pathlib import Path

import pytest
from helpers import make_result
from pytest import approx

import cilbench
from cilbench.data.catalog import list_benchmarks
from cilbench.methods.registry import METHODS
from cilbench.reports.published import load_published_results

RESULTS_DIRECTORY = Path("results/runs")


def make_seed_results(method, last_accuracies, **changes):
    """Return one two-stage result per A_T value, with consecutive seeds from 1993. A_1 is 90."""
    return [
        make_result([[90], [last, last]], method=method, seed=seed, **changes)
        for seed, last in enumerate(last_accuracies, 1993)
    ]


def parse_markdown_rows(report):
    """Return the cells of each Markdown table row, by row name."""
    lines = [line.strip("|").split("|") for line in report.render("markdown").splitlines() if line.startswith("|")]
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in lines[2:]}


def test_table_has_expected_means_ranks_and_intervals():
    results = (
        make_seed_results("drl", [80, 82, 84])
        + make_seed_results("ease", [79, 80, 81])
        + make_seed_results("simplecil", [70, 70, 70])
    )
    results += make_seed_results("joint", [95, 95, 95], upper_bound=True)
    assert parse_markdown_rows(cilbench.report(results, baseline="ease", method=["drl", "ease"])) == {
        "drl": ["**86.00 ± 1.00**", "**82.00 ± 2.00**"],
        "<i>vs ease</i>": ["+1.00 [-0.24, +2.24]", "+2.00 [-0.48, +4.48]"],  # t = 4.303, s = 1, n = 3
        "ease": ["<u>85.00 ± 0.50</u>", "<u>80.00 ± 1.00</u>"],
    }
    table = parse_markdown_rows(report := cilbench.report(results))
    assert (table["simplecil"][1], table["joint<sup>b</sup>"][1]) == ("70.00 ± 0.00", "95.00 ± 0.00")
    assert "n = 3" in str(report)


def test_lowest_forgetting_ranks_first():
    table = parse_markdown_rows(
        cilbench.report(make_seed_results("a", [80]) + make_seed_results("b", [70]), metric="forgetting")
    )
    assert (table["a"][2], table["b"][2]) == ("**10.00**", "<u>20.00</u>")


def test_baseline_difference_uses_common_seeds_and_omits_interval_for_one_seed():
    results = [*make_seed_results("a", [60, 80]), make_result([[90], [77, 77]], method="b", seed=1994)]
    report = cilbench.report(results, baseline="a")
    assert parse_markdown_rows(report)["<i>vs a</i>"] == ["-1.50<sup>c</sup>", "-3.00<sup>c</sup>"]
    assert "(b) Different seeds: n = 1 (seed 1994).\n(c) Paired seeds: n = 1." in str(report)
    assert report.records()[1]["last_difference_ci95"] is None


@pytest.mark.parametrize(
    ("changes", "expected_label"),
    [
        ({"overrides": {"lr": 0.1}}, "simplecil lr=0.1"),
        ({"shots": 5}, "few-shot: 5 training images per class"),
        ({"stages": 2}, "stopped after stage 2"),
        ({"validation": True}, "evaluated on the validation set"),
        ({"preprocess": "native"}, "native preprocessing"),
        ({"backbone": "other"}, "other, paper preprocessing"),
        ({"weights_fingerprint": "other"}, "n = 1"),
        ({"split": "B0Inc10"}, "B0Inc10"),
    ],
)
def test_runs_differing_in_more_than_seed_are_not_grouped(changes, expected_label):
    report = cilbench.report([make_result(seed=1), make_result(seed=2, **changes)])
    assert sorted(record["seeds"] for record in report.records()) == [[1], [2]]
    assert expected_label in report.render("markdown")


def test_row_name_excludes_dataset_presets():
    results = [make_result(dataset="cub", settings={"lr": 0.1}), make_result(dataset="vtab", settings={"lr": 0.2})]
    assert list(parse_markdown_rows(cilbench.report(results))) == ["simplecil"]


def test_superseded_run_is_omitted_and_counted():
    report = cilbench.report([make_result(seed=1, method_version=2), make_result(seed=2)])
    assert [record["seeds"] for record in report.records()] == [[1]]
    assert "newer version of their method or dataset: 1" in str(report)


def test_outdated_row_is_marked_and_not_ranked():
    results = [
        make_result([[50]], method_version=2),
        make_result([[99]], overrides={"lr": 1}),
        make_result([[40]], method="lda"),
    ]
    report = cilbench.report(results)
    assert [record["out_of_date"] for record in report.records()] == [False, False, True]
    assert parse_markdown_rows(report)["simplecil"][0] == "**50.00**"


def test_published_results_are_compared_with_seed_1993():
    report = cilbench.report(
        make_seed_results("simplecil", [80, 10]) + make_seed_results("lda", [1, 1]), published=True
    )
    table = {name.partition("<sup>")[0]: cells for name, cells in parse_markdown_rows(report).items()}
    assert table["<i>simplecil (published)"] == ["87.57", "81.26"]
    assert table["<i>vs published</i>"] == ["-2.57", "-1.26"]
    assert "settings unknown" in str(report)
    assert report.records()[1]["average_minus_quoted"] == approx(85 - 87.57)


@pytest.mark.parametrize(
    "changes",
    [
        {"seed": 1}, {"shots": 5}, {"stages": 2}, {"validation": True}, {"partition": "other partition"},
        {"preprocess": "native"}, {"split": "B0Inc10"}, {"backbone": "other"},
    ],
)  # fmt: skip
def test_published_results_are_omitted_for_different_protocol(changes):
    report = cilbench.report([make_result(**changes)], published=True)
    assert list(parse_markdown_rows(report)) == ["simplecil"]
    assert "quoted_last" not in report.records()[0]


def test_seven_benchmarks_are_split_to_fit_terminal_and_page():
    def make_report(methods):
        return cilbench.report([
            result
            for method, dataset in product(methods, list_benchmarks())
            for result in make_seed_results(method, [80, 82], dataset=dataset)
        ])  # fmt: skip

    report = make_report(["aper-vpt-shallow"])
    terminal_output = str(report)
    assert max(map(len, terminal_output.splitlines())) <= 80
    assert terminal_output.count("85.50 ± 0.71  81.00 ± 1.41") == 7
    for format, start_tag in (("latex", r"\begin{tabular}"), ("html", "<table>")):
        assert [subtable.count("85.50") for subtable in report.render(format).split(start_tag)[1:]] == [4, 3]
    assert report.render("latex").count(r"\caption") == 1
    assert make_report(map(str, range(30))).render("latex").count(r"\caption") == 2


def test_cli_applies_filters_and_infers_format_from_output(run_cli):
    for dataset in ("cub", "vtab"):
        make_result(dataset=dataset, results_directory=RESULTS_DIRECTORY)
    cli_result = run_cli("report", "--dataset", "CUB", "--split", "b0inc5", "--backbone", "in21k", "--output", "t.json")
    assert (cli_result.exit_code, cli_result.stdout, cli_result.stderr) == (0, "", "")
    assert [record["dataset"] for record in json.loads(Path("t.json").read_text())] == ["cub"]


def test_cli_skips_invalid_result_files_with_warning(run_cli):
    result = make_result(results_directory=RESULTS_DIRECTORY)
    invalid_counts, missing_stage = result.model_dump(mode="json"), result.model_dump(mode="json")
    invalid_counts["stages"][0]["correct"] = [101]
    del missing_stage["stages"][0]
    invalid_files = {
        "counts.json": (json.dumps(invalid_counts), "got correct=[101], top5=[100], total=[100]"),
        "newer.json": ('{"format": 99}', "newer"),
        "stages.json": (json.dumps(missing_stage), "expected len(stages[0].total) == 1, got 2"),
        "truncated.json": ('{"format": 1, "sp', "is corrupt or is not a result file (Invalid JSON"),
    }
    for name, (content, _) in invalid_files.items():
        (RESULTS_DIRECTORY / name).write_text(content)
    cli_result = run_cli("report", "--format", "json")
    assert cli_result.exit_code == 0
    assert [record["runs"] for record in json.loads(cli_result.stdout)] == [[result.id]]
    _, *warnings = cli_result.stderr.split("Skipped: ")
    for warning, (name, (_, expected_message)) in zip(warnings, invalid_files.items(), strict=True):
        assert expected_message in warning.partition(name)[2]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--method simplcil", "Did you mean 'simplecil'"),
        ("--method lda --dataset cifar100", "No result matches all filters: --method lda --dataset cifar100."),
        ("--metric forgeting", "Did you mean 'forgetting'"),
        ("--baseline drl", "Unknown baseline 'drl'"),
        ("--format tex", "Did you mean 'latex'"),
        ("--results missing", "No results found in missing."),
    ],
)
def test_invalid_arguments_exit_with_error(run_cli, arguments, expected_message):
    make_result(results_directory=RESULTS_DIRECTORY)
    make_result(method="lda", dataset="cub", results_directory=RESULTS_DIRECTORY)
    cli_result = run_cli("report", *arguments.split())
    assert (cli_result.exit_code, cli_result.stdout) == (1, "")
    assert expected_message in cli_result.stderr


def test_reference_results_load_and_match_their_file_names():
    reference_directory = Path(__file__).parents[1] / "results/reference"
    expected_ids = [path.stem for path in sorted(reference_directory.glob("*.json"))]
    assert len(expected_ids) >= 40
    assert [result.id for result in cilbench.load_results(reference_directory)] == expected_ids


def test_published_results_have_known_source_and_dataset():
    published_results = load_published_results()
    assert {result.source.partition(",")[0] for result in published_results} == {"DRL", "Wei et al."}
    assert {result.dataset for result in published_results} == set(list_benchmarks())


def test_list_methods_shows_name_paper_and_year(run_cli):
    cli_result = run_cli("list", "methods")
    assert cli_result.exit_code == 0
    rows = [re.split(r"\s{2,}", line.strip()) for line in cli_result.stdout.splitlines()]
    citations = {row[0]: row[1] for row in rows if row[0] in METHODS}
    assert list(citations) == list(METHODS)
    assert citations["drl"] == "DRL (Zhan et al., arXiv 2510.12107, 2025)"
    assert citations["aper-ssf"] == "APER with SSF (Zhou et al., IJCV 2024)"
    uncited_methods = [name for name, citation in citations.items() if not re.search(r" 20\d\d\)$", citation)]
    assert uncited_methods == ["lda", "finetune", "finetune-adapter", "joint"]
