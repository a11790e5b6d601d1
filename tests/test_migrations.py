"""Settings with a `Legacy` value, and models and results of other method versions."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import pytest
import torch
from helpers import make_result
from pins import compute_cache_keys, create_runner, load_pins
from stored_files import (
    CPU_FP32,
    INFERENCE_TOLERANCE,
    RUN_OPTIONS,
    TRAINING_TOLERANCE,
    assert_scores_close,
    get_model_path,
    install_caches,
    learn_last_class,
    load_expected_scores,
    load_stored_result,
    predict_scores,
    resume_unfinished_run,
)

import cilbench
from cilbench import CilbenchError
from cilbench.kit import Legacy, Positive, Settings, Tuning
from cilbench.learning import tuning
from cilbench.methods import drl, lda
from cilbench.methods.drl.settings import DRLSettings
from cilbench.methods.registry import METHODS, read_installed_versions, resolve_method
from cilbench.methods.versions import read_version
from cilbench.runtime.serialization import read_metadata


class NextDRLSettings(DRLSettings):
    distillation: float = 5
    reflect: Annotated[bool, Legacy(False)] = True


class NextDRL(drl.DRL):
    """A later version: it changes a default, and adds a setting that changes the scores and the state dict."""

    version = drl.DRL.version + 1
    min_loadable_version = 2
    settings_type = NextDRLSettings

    def __init__(self, settings, backbone):
        super().__init__(settings, backbone)
        if settings.reflect:
            self.sign = torch.nn.Buffer(torch.tensor(-1.0))

    def embed(self, images):
        return super().embed(images) * getattr(self, "sign", 1)


class ExtendedLDASettings(lda.LDASettings):
    gain: Annotated[Positive, Legacy(1)] = 1


def read_model_metadata(path):
    return json.loads(read_metadata(path)["cilbench model"])


@pytest.fixture
def next_drl(monkeypatch):
    install_caches("checkpoints")
    monkeypatch.setattr(drl, "DRL", NextDRL)


@pytest.mark.parametrize("method", METHODS)
def test_settings_added_since_stored_model_declare_legacy_values(method):
    method_class, metadata = resolve_method(method).method_class, read_model_metadata(get_model_path(method))
    added_keys = method_class.settings_type.model_fields.keys() - metadata["settings"].keys()
    assert added_keys - method_class.settings_type.get_legacy_values().keys() == set()
    assert method_class.min_loadable_version <= metadata["method_version"] <= method_class.version


def test_legacy_value_is_inherited_omitted_and_restored():
    class Base(Settings):
        rate: float = 0.1
        warmup: Annotated[int, Legacy(0)] = 0

    class Derived(Base):
        warmup: int = 5

    assert Base().to_stored() == Derived(warmup=0).to_stored() == {"rate": 0.1}
    assert Derived().to_stored() == {"rate": 0.1, "warmup": 5}
    assert Derived.from_stored({"rate": 0.2}) == Derived(rate=0.2, warmup=0)
    assert Derived.from_stored(Derived().to_stored()) == Derived()


def test_added_setting_keeps_run_id_and_can_be_swept(monkeypatch):
    install_caches()
    options = {"method": "lda", "validate": True, **RUN_OPTIONS}
    [original_result] = cilbench.run(**options, **CPU_FP32)
    monkeypatch.setattr(lda.LDA, "settings_type", ExtendedLDASettings)
    Path("grid.toml").write_text("settings.gain = [1, 2]")
    sweep_result = cilbench.sweep("grid.toml", replace=options, **CPU_FP32)
    assert [state for _, state in sweep_result.grid] == ["done", "to do"]
    assert (sweep_result.results[0], sweep_result.results[1].overrides) == (original_result, {"gain": 2})
    assert sweep_result.best[0].settings == {"gain": 1}
    assert list(cilbench.plot("sweep").axes[0].lines[0].get_xdata()) == [1, 2]


@pytest.mark.parametrize(("warmup", "keeps_key"), [(0, True), (1, False)])
def test_tuning_cache_key_omits_legacy_value(monkeypatch, warmup, keeps_key):
    class ExtendedTuning(Tuning):
        warmup: Annotated[int, Legacy(0)] = 0

    install_caches()
    monkeypatch.setattr(tuning, "Tuning", ExtendedTuning)
    monkeypatch.setattr("pins.Tuning", lambda **values: ExtendedTuning(warmup=warmup, **values))
    key = compute_cache_keys(create_runner())["tuned adapter"]
    assert (key == load_pins()["shared"]["tuned adapter"]) == keeps_key


def test_older_model_predicts_and_learns_with_its_own_arithmetic(next_drl, stored_images):
    model_path, expected = get_model_path("drl"), load_expected_scores("drl")
    assert_scores_close(predict_scores(model_path, stored_images), expected["exported"], INFERENCE_TOLERANCE)
    extended_path = learn_last_class(model_path, stored_images)
    assert_scores_close(predict_scores(extended_path, stored_images), expected["after_learn"], TRAINING_TOLERANCE)
    assert read_model_metadata(extended_path)["method_version"] == 2


def test_older_result_exports_and_plots(next_drl, stored_images):
    result = load_stored_result("drl")
    scores = predict_scores(cilbench.export(result, "model.safetensors"), stored_images)
    assert_scores_close(scores, load_expected_scores("checkpoints")["finished"], INFERENCE_TOLERANCE)
    assert len(cilbench.plot("tsne", [result], **CPU_FP32).axes[0].lines) == 5


def test_older_sweep_job_resumes_with_its_own_arithmetic(next_drl, stored_images):
    result, trained_epochs = resume_unfinished_run()
    assert (result.spec.method_version, trained_epochs) == (2, [1, 0, 1])
    scores = predict_scores(cilbench.export(result, "model.safetensors"), stored_images)
    assert_scores_close(scores, load_expected_scores("checkpoints")["unfinished"], TRAINING_TOLERANCE)


def test_legacy_value_that_is_not_the_default_counts_as_override(next_drl):
    default, legacy = (create_runner("drl", settings=settings).run_plan for settings in ({}, {"reflect": False}))
    assert (default.spec.settings["reflect"], default.overrides) == (True, {})
    assert ("reflect" in legacy.spec.settings, legacy.overrides) == (False, {"reflect": False})


@pytest.mark.parametrize(
    ("version", "message"), [(1, r"(?s)version 2.*newer than the installed version 1.*Upgrade"), (99, "oldest.* 99")]
)
def test_version_outside_loadable_range_is_rejected(next_drl, monkeypatch, stored_images, version, message):
    monkeypatch.setattr(drl, "DRL", type("Plugin", (NextDRL,), {"version": version}))
    with pytest.raises(CilbenchError, match=message):
        predict_scores(get_model_path("drl"), stored_images)
    with pytest.raises(CilbenchError, match=message):
        resume_unfinished_run()


def test_versions_read_from_source_equal_class_versions():
    assert read_installed_versions([*METHODS, "absent"]) == {name: resolve_method(name).version for name in METHODS}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("class Plugin(Method[S]):\n    version: ClassVar[int] = 4", 4),
        ("from cilbench.kit import Method as Base\nclass Plugin(Base[S]): ...", 1),
        ("class Base:\n    version = 7\nclass Plugin(Base): ...", 7),
        ("class Base:\n    version = 7\nclass Plugin(Base):\n    version = Base.version + 1", None),
        ("class Base:\n    version = 7\nclass Plugin(Base, Mixin): ...", None),
        ("from plugin import Plugin", None),
        ("from absent_package import Plugin", None),
        ("class Plugin(", None),
    ],
)
def test_read_version(monkeypatch, source, expected):
    Path("plugin.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    assert read_version("plugin", "Plugin") == expected


def test_report_compares_with_installed_versions_without_importing_methods():
    files = {
        "lab/__init__.py": "import torch\nfrom .median import Median",
        "lab/median.py": "from cilbench.kit import Method\nclass Median(Method):\n    version = 3",
        "lab-1.0.dist-info/METADATA": "Name: lab\nVersion: 1.0\n",
        "lab-1.0.dist-info/entry_points.txt": "[cilbench.methods]\nmedian = lab:Median\ncurrent = lab:Median\n",
    }
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    versions = {"drl": 1, "ease": resolve_method("ease").version, "median": 2, "current": 3, "uninstalled": 1}
    for method, version in versions.items():
        make_result(method=method, method_version=version, results_directory=Path("results/runs"))
    command = [sys.executable, "-X", "importtime", "-m", "cilbench", "report", "--format", "json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [record["method"] for record in json.loads(process.stdout) if record["out_of_date"]] == ["drl", "median"]
    assert " torch\n" not in process.stderr
