"""External methods, loaded from files and entry points. The sources are the two examples in docs/own-method.md."""

import re
import sys
from pathlib import Path

import pytest

import cilbench
from cilbench import CilbenchError
from cilbench.methods.registry import resolve_method
from cilbench.testing import check_method

PAGE = (Path(__file__).parents[1] / "docs/own-method.md").read_text(encoding="utf-8")
MEDIAN, ANCHORED, _ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def write_source(source, name="median.py"):
    Path(name).write_text(source)
    return name


@pytest.mark.parametrize(("source", "settings"), [(MEDIAN, {"normalise": False}), (ANCHORED, {"epochs": 2})])
def test_documented_examples_run_and_pass_check_method(run_method, source, settings):
    check_method(write_source(source), settings)
    result = run_method("median.py", settings=settings)
    assert (result.spec.method, result.overrides) == ("median.py", settings)
    assert result.last > 80


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("rows.quantile(0.5, dim=0)", "rows[0] + __import__('random').random()", "not repeatable"),
        ("nn.Buffer(torch.empty(0, backbone.width))", "torch.empty(0, backbone.width)", "not resumable"),
        ("self.medians)\n", "self.medians).softmax(0)\n", "depend on the other images"),
    ],
)  # fmt: skip
def test_check_method_detects_each_violation(original, replacement, message):
    with pytest.raises(AssertionError, match=message):
        check_method(write_source(MEDIAN.replace(original, replacement)))


def test_editing_method_file_marks_results_stale_until_reverted(run_method):
    original_result = run_method(write_source(MEDIAN))
    write_source(MEDIAN.replace("0.5", "0.4"))
    assert "median.py has changed since" in str(cilbench.report())
    edited_result = run_method("median.py")
    assert edited_result.id != original_result.id
    assert [record["runs"] for record in cilbench.report().records()] == [[edited_result.id]]
    write_source(MEDIAN)
    assert [record["runs"] for record in cilbench.report().records()] == [[original_result.id]]


def test_files_with_equal_names_get_separate_rows_and_import_sibling_modules(run_method):
    for directory in ("a", "b"):
        Path(directory).mkdir()
        write_source("", f"{directory}/sibling_{directory}.py")
        run_method(write_source(f"import sibling_{directory}\n{MEDIAN}", f"{directory}/median.py"))
    assert [Path(record["name"]).parent.name for record in cilbench.report().records()] == ["a", "b"]


def test_attachment_fingerprint_covers_source_and_attributes(backbone):
    source = f"{MEDIAN}\nfrom cilbench.kit import Attachment\nclass Gain(Attachment):\n    pass\n"
    fingerprints = []
    for text, gain in ((source, 1), (source, 1), (source, 2), (source + "x = 1", 1)):
        attachment = sys.modules[resolve_method(write_source(text)).method_class.__module__].Gain()
        attachment.gain = gain
        fingerprints.append(backbone.with_attachment(attachment).fingerprint)
    assert [fingerprints.index(fingerprint) for fingerprint in fingerprints] == [0, 0, 2, 3]


def test_exported_model_requires_unchanged_method_file(run_method, image_directory):
    model, images = cilbench.export(run_method(write_source(MEDIAN)), "model.safetensors"), image_directory / "test"
    assert len(cilbench.predict(model, images, method="median.py")) == 20
    with pytest.raises(CilbenchError, match="--method"):
        cilbench.predict(model, images)
    with pytest.raises(CilbenchError, match="version"):
        cilbench.predict(model, images, method=write_source(MEDIAN + "x = 1"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "but has 0"),
        (MEDIAN.replace("bool = True", "list = []"), "'normalise' of median.py must be a number"),
        (MEDIAN + ANCHORED, "but has 2"),
        (MEDIAN.replace("def scores", "def score"), "does not implement scores"),
        (MEDIAN.replace("self.medians)\n", "self.medians).T\n"), "shape"),
    ],
)
def test_invalid_method_file_raises_descriptive_error(run_method, source, message):
    with pytest.raises(CilbenchError, match=message):
        run_method(write_source(source))


def test_entry_point_registers_method(run_method, run_cli, monkeypatch):
    write_source(MEDIAN, "lab_methods.py")
    Path("lab-1.0.dist-info").mkdir()
    write_source("Name: lab\nVersion: 1.0\n", "lab-1.0.dist-info/METADATA")
    write_source("[cilbench.methods]\nmedian = lab_methods:Median\n", "lab-1.0.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(Path.cwd())
    assert run_method("median").spec.method_version == 1
    listing = run_cli("list", "methods")
    assert listing.exit_code == 0
    assert "Provided by package lab" in listing.stdout
