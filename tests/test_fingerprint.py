"""An attachment's cache key changes with everything that can change its features, and with nothing else."""

import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from cilbench.kit import Attachment, ParallelAdapter, ScaleAndShift
from cilbench.testing.checks import create_harness


class Gain(Attachment):
    def __init__(self, gain=1):
        super().__init__()
        self._gain, self.layer = gain, nn.Identity()

    def tokens(self, block, x):
        return x * self._gain


def make_large_tensor(middle_value):
    return torch.zeros(2000).index_fill(0, torch.tensor(1000), middle_value)


def make_linear(value):
    nn.init.constant_((layer := nn.Linear(1, 1, bias=False)).weight, value)
    return layer


MODIFICATIONS = {
    "private attribute": lambda module, value: setattr(module, "_gain", value),
    "non-persistent buffer": lambda module, value: module.register_buffer("mask", torch.tensor(value), False),
    "large tensor": lambda module, value: setattr(module, "table", make_large_tensor(value)),
    "small difference": lambda module, value: setattr(module, "table", torch.tensor(1 + value * 1e-6)),
    "nested tensor": lambda module, value: setattr(module, "tables", {"a": [make_large_tensor(value)]}),
    "array": lambda module, value: setattr(module, "table", np.asarray(make_large_tensor(value))),
    "object": lambda module, value: setattr(module, "state", SimpleNamespace(table=make_large_tensor(value))),
    "unregistered module": lambda module, value: setattr(module, "layers", [make_linear(value), module]),
    "closure": lambda module, value: setattr(module, "scale", lambda x: x * value),
    "partial": lambda module, value: setattr(module, "scale", partial(torch.mul, other=value)),
    "torch submodule": lambda module, value: setattr(next(module.children()), "table", make_large_tensor(value)),
    "hook": lambda module, value: next(module.children()).register_forward_hook(lambda _, __, x: x * value),
}


@pytest.mark.parametrize("is_built_in", [False, True])
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_fingerprint_covers_state_outside_state_dict(backbone, modification, is_built_in):
    fingerprints = []
    for value in (2, 3, 2):
        torch.manual_seed(0)
        attachment = ParallelAdapter(backbone.card, 2) if is_built_in else Gain()
        MODIFICATIONS[modification](attachment, value)
        fingerprints.append(backbone.with_attachment(attachment).fingerprint)
    assert [fingerprints.index(fingerprint) for fingerprint in fingerprints] == [0, 1, 0]


def test_fingerprint_covers_class_attributes(backbone, monkeypatch):
    fingerprints = []
    for value in (2, 3, 2):
        monkeypatch.setattr(Gain, "SCALE", value, raising=False)
        fingerprints.append(backbone.with_attachment(Gain()).fingerprint)
    assert [fingerprints.index(fingerprint) for fingerprint in fingerprints] == [0, 1, 0]


@pytest.mark.parametrize(("attribute", "expected_count"), [("backbone", 1), ("lock", 2)])
def test_fingerprint_repeats_only_if_attributes_can_be_inspected(backbone, attribute, expected_count):
    encoder = backbone.with_attachment(Gain({"backbone": backbone, "lock": threading.Lock()}[attribute]))
    assert len({encoder.fingerprint, encoder.fingerprint}) == expected_count


def test_fingerprint_excludes_cuda_device_index(backbone, monkeypatch):
    encoder, extra_repr = backbone.with_attachment(ScaleAndShift(backbone.card)), nn.ParameterDict.extra_repr
    expected = encoder.fingerprint
    monkeypatch.setattr(nn.ParameterDict, "extra_repr", lambda self: extra_repr(self).replace("]", " (cuda:1)]"))
    assert encoder.fingerprint == expected


def test_features_follow_private_attribute(backbone):
    with create_harness("simplecil", {}, backbone.runtime) as harness:
        runner, attachment = harness.executor.create_runner(harness.run_plan), Gain()
        with runner.image_provider.open_images(runner.partition.test_indices[:2]) as images:
            encoder = runner.backbone.with_attachment(attachment)
            for attributes in ({"_gain": 1}, {"_gain": 3}, {"_gain": 5, "lock": threading.Lock()}):
                vars(attachment).update(attributes)
                torch.testing.assert_close(images.features(encoder), images.map(encoder))


@torch.no_grad()
def test_encoder_disables_dropout_and_restores_training_mode(backbone):
    adapter, pixels = ParallelAdapter(backbone.card, 8), torch.randn(2, 3, *[backbone.card.native.size] * 2)
    for parameter in adapter.parameters():
        nn.init.normal_(parameter)
    features = backbone.with_attachment(adapter)(pixels)
    assert all(module.training for module in adapter.modules())
    assert torch.equal(features, backbone(pixels, adapter.eval()))
