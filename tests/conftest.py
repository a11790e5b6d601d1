"""Fixtures and configuration shared by all tests."""

import sys
from dataclasses import dataclass

import hypothesis
import pytest
import torch
from stored_files import extract_images

import cilbench
from cilbench import cli
from cilbench.backbone.vit import Backbone
from cilbench.backbone.weights import resolve_backbone
from cilbench.features.images import Images
from cilbench.runtime.device import Runtime
from cilbench.testing.synthetic import write_synthetic_backbone, write_synthetic_dataset

torch.set_num_threads(1)  # the synthetic models are too small to benefit from more threads

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50,
    suppress_health_check=[hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.function_scoped_fixture],
)  # fmt: skip
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """Give each test its own cache directory and working directory, and disable the Hugging Face Hub."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name, value in {"CILBENCH_HOME": tmp_path / "home", "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.delenv("CILBENCH_DATASETS", raising=False)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def vit_file(tmp_path_factory):
    """The weights file of a small, randomly initialized ViT."""
    return write_synthetic_backbone(tmp_path_factory.mktemp("toy") / "vit")


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Five classes with 6, 5, 1, 7 and 6 training images, and 4 test images per class. Read-only."""
    return write_synthetic_dataset(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def stored_images(tmp_path_factory):
    """The images of the dataset in tests/fixtures, as files. Read-only."""
    return extract_images(tmp_path_factory.mktemp("stored-images"))


@pytest.fixture
def backbone(vit_file):
    return Backbone(resolve_backbone(str(vit_file)), Runtime.from_options("cpu", "fp32"))


@pytest.fixture
def synthetic_dataset(image_directory):
    """The manifest of `image_directory`, prepared under the name "toy"."""
    return cilbench.prepare("toy", image_directory, features=False)


@pytest.fixture
def run_method(synthetic_dataset, vit_file):
    """A function that calls `cilbench.run` on the synthetic dataset and backbone, and returns the only result."""

    def run_method(method, **options):
        defaults = {"dataset": "toy", "split": "B0Inc2", "backbone": vit_file, "device": "cpu", "precision": "fp32"}
        [result] = cilbench.run(method, **defaults | options)
        return result

    return run_method


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the CLI in this process and returns a `CliResult`."""

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["cilbench", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CliResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_cli


@pytest.fixture
def encoded_keys(monkeypatch):
    """The keys of all images that are encoded into the feature cache during the test."""
    recorded_keys, encode_to_cache = [], Images._encode_to_cache

    def record_keys(self, keys, *args):
        recorded_keys.extend(keys)
        encode_to_cache(self, keys, *args)

    monkeypatch.setattr(Images, "_encode_to_cache", record_keys)
    return recorded_keys
