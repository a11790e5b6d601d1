"""Several `train` calls in one stage."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from cilbench.kit import Features, Schedule, Stage, train
from cilbench.learning.checkpoint_timer import CheckpointTimer
from cilbench.runtime.device import Runtime


@pytest.fixture(autouse=True)
def save_every_epoch(monkeypatch):
    monkeypatch.setattr(CheckpointTimer, "is_due", True)


def train_in_sequence(*, shares_model, step_limit=None, checkpoint_directory="stage"):
    """Call `train` three times for two steps each. Return the stage, the final weights and each step's seed."""
    stage = Stage(0, range(1), None, np.zeros(1), Runtime.from_options("cpu", "fp32"), 0, Path(checkpoint_directory))
    torch.manual_seed(0)
    models = [nn.Linear(1, 1)] * 3 if shares_model else [nn.Linear(1, width) for width in (1, 2, 3)]
    features, seeds = Features(1, lambda: (torch.randn(1, 1), torch.zeros(1))), []
    for model in models:

        def compute_loss(inputs, _, model=model):
            if len(seeds) == step_limit:
                raise InterruptedError
            seeds.append(torch.initial_seed())
            return model(inputs).square().mean()

        train(stage, model, compute_loss, Schedule(epochs=2), features=features)
    return stage, [model.weight.tolist() for model in models], seeds


@pytest.mark.parametrize(("shares_model", "parameter_count"), [(True, 2), (False, 12)])
def test_each_call_trains_with_its_own_seeds_and_checkpoint(shares_model, parameter_count):
    stage, _, seeds = train_in_sequence(shares_model=shares_model)
    assert len(set(seeds)) == 6
    assert sorted(path.stem for path in Path("stage").iterdir()) == ["training", "training-2", "training-3"]
    assert stage.trained_parameters == parameter_count
    stage.reseed("training", 0)
    assert seeds[0] == torch.initial_seed()


@pytest.mark.parametrize("shares_model", [True, False])
def test_interrupted_second_call_resumes_at_its_epoch(shares_model):
    _, expected_weights, expected_seeds = train_in_sequence(shares_model=shares_model, checkpoint_directory="reference")
    with pytest.raises(InterruptedError):
        train_in_sequence(shares_model=shares_model, step_limit=3)
    _, weights, seeds = train_in_sequence(shares_model=shares_model)
    assert (weights, seeds) == (expected_weights, expected_seeds[3:])
