"""The data that each plot shows, the output formats, and invalid arguments."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import make_result
from pytest import approx

import cilbench

RESULTS_DIRECTORY = Path("results/runs")


@pytest.fixture
def results():
    """Two seeds for each of three values of `draws`. The last two results have the default value."""
    return [
        make_result([[90], [accuracy + seed, accuracy - 10 + seed]], method="ncptm-cm", seed=seed,
                    settings={"draws": draws}, overrides={} if draws == 256 else {"draws": draws},
                    results_directory=RESULTS_DIRECTORY)
        for draws, accuracy in ((32, 60), (512, 81), (256, 80))
        for seed in (0, 2)
    ]  # fmt: skip


def test_curves_plot_mean_and_std_band(results):
    [axes] = cilbench.plot("curves", results[-2:]).axes
    assert axes.lines[0].get_xydata().tolist() == [[5, 90], [10, 76]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].min() == approx(76 - 2**0.5)


def test_matrix_has_stages_as_rows_and_tasks_as_columns(results):
    axes = cilbench.plot("matrix", results[-2:]).axes[0]
    assert axes.collections[0].get_array().tolist() == [[90, None], [81, 71]]


def test_cost_plots_metric_against_cost_metric(results):
    [axes] = cilbench.plot("cost", results[-2:], against="time", metric="average").axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 83]]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Time (minutes)", "Average accuracy (%)")


def test_sweep_includes_default_value_and_sorts_values(results):
    [axes] = cilbench.plot("sweep", results).axes
    assert axes.lines[0].get_xydata().tolist() == [[32, 56], [256, 76], [512, 77]]


def test_sweep_requires_varying_setting(results):
    with pytest.raises(cilbench.CilbenchError, match="No setting varies"):
        cilbench.plot("sweep", results[:2])


def test_sweep_over_string_setting_replaces_control_characters():
    results = [make_result(method="custom", overrides={"mode": value}) for value in ("a\x1bb", "$^$")]
    [axes] = cilbench.plot("sweep", results, output="sweep.svg").axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["$^$", "a b"]
    assert ElementTree.parse("sweep.svg").getroot().tag == "{http://www.w3.org/2000/svg}svg"


@pytest.mark.parametrize(("extension", "signature"), [("png", b"\x89PNG"), ("PDF", b"%PDF"), ("svg", b"<?xml")])
def test_extension_selects_output_format(run_cli, results, extension, signature):
    make_result(method=r"_$\invalid{$", results_directory=RESULTS_DIRECTORY)  # would fail if parsed as mathtext
    output_path = Path(f"figures/curves.{extension}")
    cli_result = run_cli("plot", "curves", "--output", output_path)
    assert (cli_result.exit_code, cli_result.stdout) == (0, f"{output_path}\n")
    assert output_path.read_bytes().startswith(signature)


def test_tsne_plots_classes_seen_by_last_and_earlier_stage(run_method):
    result = run_method("drl", settings={"epochs": 1})
    for stage, class_count in ((None, 5), (2, 4)):
        figure = cilbench.plot("tsne", run=result.id, stage=stage, device="cpu")
        assert [len(line.get_xdata()) for line in figure.axes[0].lines] == [4] * class_count
        assert [text.get_text() for text in figure.legends[0].texts] == result.class_names[:class_count]
    assert cilbench.load_results() == [result]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("curve", "Did you mean 'curves'"),
        ("curves --output a.jpg", "png, pdf, svg"),
        ("curves ncptm-cm", "6 runs match 'ncptm-cm'"),
        ("tsne", "t-SNE plots one run, but 6 runs match"),
        ("tsne {run_id} --stage 3", "--stage must be between 1 and 2 for this run, got 3"),
        ("tsne {run_id} --classes 0", "--classes must be at least 1, got 0"),
    ],
)
def test_invalid_arguments_exit_with_error(run_cli, results, arguments, expected_message):
    cli_result = run_cli("plot", *arguments.format(run_id=results[0].id).split())
    assert (cli_result.exit_code, cli_result.stdout) == (1, "")
    assert expected_message in cli_result.stderr
