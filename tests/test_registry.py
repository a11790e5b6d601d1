"""Tests that run on every registered method."""

from statistics import fmean

import pytest
import torch
from helpers import get_counts, get_fast_settings, iter_stage_learners
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cilbench
from cilbench.data.catalog import list_benchmarks
from cilbench.learning.trainer import Trainer
from cilbench.methods.base import Method
from cilbench.methods.registry import METHODS, resolve_method
from cilbench.runtime.device import Runtime
from cilbench.runtime.dropout import Dropout
from cilbench.testing import check_method
from cilbench.testing.checks import create_harness

pytestmark = pytest.mark.parametrize("method", METHODS)


def test_method_is_repeatable_resumable_and_batch_independent(method):
    check_method(method, get_fast_settings(method))


def test_bf16_run_with_single_class_stages_is_repeatable(method, run_method):
    options = {"split": "B0Inc1", "precision": "bf16", "settings": get_fast_settings(method)}
    first_result = run_method(method, **options)
    cilbench.clean("features", "tuned", "checkpoints")
    assert get_counts(run_method(method, **options, force=True)) == get_counts(first_result)
    assert [stage.classes for stage in first_result.stages] == [1, 2, 3, 4, 5]


def test_method_beats_chance_without_access_to_previous_images(method, run_method, monkeypatch):
    method_class, previous_images = resolve_method(method).method_class, []
    learn = method_class.learn

    def checked_learn(self, stage):
        for images in previous_images:
            with pytest.raises(cilbench.CilbenchError, match="protocol forbids"):
                images.features(self.backbone)
        assert set(stage.host_labels) == set(stage.classes)
        previous_images.append(stage.images)
        learn(self, stage)

    monkeypatch.setattr(method_class, "learn", checked_learn)
    settings = get_fast_settings(method)
    if "epochs" in settings:  # the fast settings give two to four optimizer steps per stage, too few to fit a head
        settings |= {"epochs": 8, "lr": 0.01}
    result = run_method(method, settings=settings)
    chance_accuracy = fmean(100 / class_count for class_count in (2, 4, 5))
    assert result.average > chance_accuracy + 10
    assert [len(images) for images in previous_images] == [0, 0, 0]


def test_presets_are_valid_and_every_setting_has_help(method):
    method_class = resolve_method(method).method_class
    for dataset, preset in method_class.presets.items():
        assert dataset in list_benchmarks()
        assert method_class.resolve_settings(dataset, {}).model_dump().items() >= preset.items()
    settings_type = method_class.settings_type
    assert [key for key in settings_type.model_fields if not settings_type.get_help(key)] == []


class MetaDeviceMode(TorchDispatchMode):
    """Simulates a GPU with the `meta` device: mixed-device operators fail, and host reads return constants."""

    def __init__(self):
        super().__init__()
        self.read_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, kwargs or {}
        if operator is aten._local_scalar_dense.default and args[0].is_meta:
            self.read_count += 1
            return 1.0 if args[0].is_floating_point() else 0
        if operator is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.read_count += 1
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim}
        assert len(devices) <= 1 or operator is aten.copy_.default, f"{operator} mixes {devices}"
        return operator(*args, **kwargs)


def test_tensors_stay_on_device_and_training_step_never_synchronizes(method, monkeypatch):
    mode, step = MetaDeviceMode(), Trainer.step

    def checked_step(self, *batch):
        read_count = mode.read_count
        loss = step(self, *batch)
        assert mode.read_count == read_count
        assert loss.is_meta
        return loss

    monkeypatch.setattr(Trainer, "step", checked_step)
    settings = {key: 1 if "epochs" in key else value for key, value in get_fast_settings(method).items()}
    with create_harness(method, settings, Runtime(torch.device("meta"), "fp32")) as harness, mode:
        runner = harness.executor.create_runner(harness.run_plan)
        *_, learner = iter_stage_learners(runner)
        with runner.image_provider.open_images(runner.partition.test_indices[:8]) as images:
            assert learner.method.scores(images).is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_method_is_repeatable_resumable_and_batch_independent_on_cuda(method, precision):
    check_method(method, get_fast_settings(method), device="cuda", precision=precision)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("bf16", 0.15), ("fp16", 0.05)])
def test_cuda_scores_match_cpu_scores(method, precision, tolerance, monkeypatch):
    """CUDA has a different RNG, so both runs sample on the CPU and have dropout disabled."""

    def wrap_cpu_sampler(sample):
        return lambda *sizes, device=None, **options: sample(*sizes, **options).to(device)

    for name in ("rand", "randn", "randperm", "randint"):
        monkeypatch.setattr(torch, name, wrap_cpu_sampler(getattr(torch, name)))
    monkeypatch.setattr(Dropout, "forward", lambda _, x: x)
    monkeypatch.setattr(Method, "recordable", False)
    scores = []
    for runtime in (Runtime.from_options("cpu", "fp32"), Runtime.from_options("cuda", precision)):
        with create_harness(method, get_fast_settings(method), runtime) as harness:
            scores.append(harness.compute_scores(harness.train()))
    assert torch.dist(*scores) < tolerance * scores[0].norm()
