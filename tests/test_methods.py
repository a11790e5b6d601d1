"""Method-specific behavior: ablation settings, reference implementations, frozen modules and resource counts."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import get_fast_settings, iter_stage_learners
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics.pairwise import cosine_similarity

from cilbench.backbone import vit as vit_module
from cilbench.backbone.weights import load_vit
from cilbench.learning import tuning
from cilbench.learning.trainer import Trainer
from cilbench.methods.base import Method
from cilbench.methods.drl import DRL
from cilbench.methods.drl.settings import DRLSettings
from cilbench.methods.drl.stream import Stream, compute_class_tokens
from cilbench.methods.registry import METHODS
from cilbench.runtime.device import Runtime
from cilbench.testing.checks import create_harness


def create_method_harness(method, device="cpu", precision="fp32", **settings):
    return create_harness(method, get_fast_settings(method) | settings, Runtime.from_options(device, precision))


def train_and_score(method, **settings):
    with create_method_harness(method, **settings) as harness:
        return harness.compute_scores(harness.train())


def iter_frozen_features(harness):
    runner = harness.executor.create_runner(harness.run_plan)
    for indices in (runner.partition.train_indices, runner.partition.test_indices):
        with runner.image_provider.open_images(indices) as images:
            yield images.features(runner.backbone).double().numpy(), runner.partition.labels[indices]


ABLATIONS = {
    "drl": {
        "loss": ["ce", "ce+bce"], "distillation": [0], "negative_weight": [1], "anchor": [0], "negative_anchor": ["+k"],
        "fusion": ["sum", "source-gate", "none"], "attention": ["self", "learned"], "hidden_ratio": [0.5],
        "source": ["previous"], "norms": [False], "batch_norm": [False], "scoring": ["concatenated"], "scale": [1],
        "frozen_weight": [0], "other_weight": [1], "residual": [False], "imprint": [False], "standardize": [False],
    },
    "ncptm-cm": {
        "adapter": [False], "classifier": ["random", "learned"], "module": ["linear"], "logsum": [False], "draws": [4],
        "mixup": [False], "new_classes": ["real", "drawn"], "power": [2], "temperature": [1], "input_dropout": [0],
    },
    "ncptm-fm": {"class_balance": [0]},
    "aper-adapter": {"loss": ["margin-ce"]},
    "ease": {"loss": ["margin-ce"], "other_weight": [1]},
    "lwf": {"distillation": [0]},
    "sdc": {"sigma": [0.01]},
}  # fmt: skip


@pytest.mark.parametrize("method", ABLATIONS)
def test_each_ablation_produces_distinct_scores(method):
    scores_by_variant = {"defaults": train_and_score(method)}
    for key, values in ABLATIONS[method].items():
        for value in values:
            scores = train_and_score(method, **{key: value})
            assert scores.shape == (20, 5)
            assert scores.isfinite().all(), f"{key}={value}"
            duplicates = [name for name, other in scores_by_variant.items() if torch.equal(other, scores)]
            assert duplicates == [], f"{key}={value}"
            scores_by_variant[f"{key}={value}"] = scores


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_cuda_graph_steps_are_bit_identical_to_eager_steps(method, monkeypatch):
    ablations = [{key: value} for key, values in ABLATIONS.get(method, {}).items() for value in values]
    epoch_settings = {key: 4 for key in get_fast_settings(method) if "epochs" in key}

    def score_all_variants():
        return [
            train_and_score(method, device="cuda", precision="bf16", **epoch_settings | ablation)
            for ablation in [{}, *ablations]
        ]

    graph_scores = score_all_variants()
    monkeypatch.setattr(Method, "recordable", False)
    torch.testing.assert_close(graph_scores, score_all_variants(), rtol=0, atol=0)


@pytest.mark.gpu
def test_trainer_falls_back_to_eager_steps_after_out_of_memory_in_capture():
    model, sizes = torch.nn.Linear(3, 1).cuda(), []

    def compute_loss(x, y):
        sizes.append(len(x))
        if len(x) == 7 and torch.cuda.is_current_stream_capturing():
            torch.empty(2**45, device="cuda")
        return (model(x) - y).square().mean()

    trainer = Trainer(
        model, compute_loss, tuning.Tuning(), Runtime.from_options("cuda", "fp32"), "sgd", 8, recordable=True
    )
    for size in (6, 6, 6, 6, 7, 7, 6):
        x, y = torch.randn(size, 3, device="cuda"), torch.randn(size, 1, device="cuda")
        expected = (model(x) - y).square().mean().item()
        assert trainer.step(x, y).item() == pytest.approx(expected, rel=1e-4)
    assert sizes == [6, 6, 7, 7, 4, 3, 4, 2]


def test_recordable_defaults_to_false_for_external_subclass(backbone):
    class Subclass(DRL):
        pass

    assert DRL(DRLSettings(), backbone).recordable is True
    assert Subclass(DRLSettings(), backbone).recordable is False


def test_simplecil_scores_are_cosines_to_means_of_unnormalized_features():
    with create_method_harness("simplecil") as harness:
        (features, labels), (test_features, _) = iter_frozen_features(harness)
        means = np.stack([features[labels == label].mean(0) for label in range(5)])
        expected = cosine_similarity(test_features, means)
        np.testing.assert_allclose(harness.compute_scores(harness.train()), expected, atol=1e-5)


def test_incremental_lda_matches_sklearn_fitted_on_all_classes():
    class PooledCovariance:
        def fit(self, _):
            centered = features - np.stack([features[labels == label].mean(0) for label in labels])
            covariance = centered.T @ centered / len(features)
            self.covariance_ = covariance + 0.3 * covariance.diagonal().mean() * np.eye(len(covariance))

    with create_method_harness("lda", shrinkage=0.3) as harness:
        (features, labels), (test_features, _) = iter_frozen_features(harness)
        reference = LinearDiscriminantAnalysis("lsqr", priors=np.full(5, 0.2), covariance_estimator=PooledCovariance())
        expected = reference.fit(features, labels).decision_function(test_features) - np.log(0.2)
        np.testing.assert_allclose(
            harness.compute_scores(harness.train()), expected, atol=1e-3 * np.abs(expected).max()
        )


@pytest.mark.parametrize("fusion", ["gate", "sum", "source-gate", "none"])
@pytest.mark.parametrize("source", ["previous", "vit"])
@pytest.mark.parametrize("residual", [True, False])
def test_drl_streams_match_reference_implementation(backbone, fusion, source, residual):
    """The reference runs one full pass per stream, and computes all tokens of the last block."""
    torch.manual_seed(0)
    settings, vit = DRLSettings(fusion=fusion, source=source, residual=residual), load_vit(backbone.card)
    streams, pixels = [Stream(backbone.card, settings) for _ in range(2)], torch.rand(2, 3, 32, 32)
    for weight in (weight for stream in streams for weight in stream.parameters()):
        torch.nn.init.normal_(weight, std=0.3)

    def normalize_tokens(x):
        return torch.nn.functional.layer_norm(x, [32])

    tokens, attention_maps = [vit._pos_embed(vit.patch_embed(pixels))], []
    for block in vit.blocks:
        q, k, _ = block.attn.qkv(block.norm1(tokens[-1])).view(2, 17, 3, 2, 16).unbind(2)
        attention_maps.append((torch.einsum("bihd,bjhd->bhij", q, k) / 4).softmax(-1))
        tokens.append(block(tokens[-1]))
    expected, sources = [vit.norm(tokens[-1])[:, 0]], tokens
    for stream in streams:
        e = [tokens[0]]
        for block, attention, s in zip(stream.blocks, attention_maps, sources[1:], strict=True):
            u = torch.einsum(
                "bhij,bjhd->bihd", attention, block.adapter(normalize_tokens(e[-1])).view(2, 17, 2, 16)
            ).flatten(2)
            m = block.gate(normalize_tokens(s)).sigmoid() if hasattr(block, "gate") else 0
            e.append({"gate": (1 - m) * u + m * s, "sum": u + s, "source-gate": u + m * s, "none": u}[fusion])
        skip = torch.einsum("bhij,bjhd->bihd", attention, normalize_tokens(e[-2]).view(2, 17, 2, 16)).flatten(2)
        expected.append((u + residual * skip)[:, 0])
        sources = e if source == "previous" else tokens
    actual = compute_class_tokens(backbone, streams, pixels, settings)
    torch.testing.assert_close(actual, torch.stack(expected, 1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("method", "attribute"), [("drl", "streams"), ("ease", "adapters"), ("coda-prompt", "pool")])
def test_modules_of_previous_stages_stay_bit_identical(method, attribute):
    with create_method_harness(method) as harness:
        learners = iter_stage_learners(harness.executor.create_runner(harness.run_plan))
        *previous_states, final_state = (
            deepcopy(getattr(learner.method, attribute).state_dict()) for learner in learners
        )
    assert [len(state) / len(final_state) for state in previous_states] == [1 / 3, 2 / 3]
    for state in previous_states:
        torch.testing.assert_close({name: final_state[name] for name in state}, state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "expected_count"),
    [({}, 1), ({"source": "previous"}, 3), ({"source": "previous", "fusion": "none"}, 1)],
)
def test_drl_training_runs_previous_streams_only_if_they_are_inputs(monkeypatch, settings, expected_count):
    stream_counts = []

    def count_streams(backbone, streams, *arguments):
        stream_counts.append(len(streams) * torch.is_grad_enabled())
        return compute_class_tokens(backbone, streams, *arguments)

    monkeypatch.setattr("cilbench.methods.drl.method.compute_class_tokens", count_streams)
    train_and_score("drl", **settings)
    assert max(stream_counts) == expected_count


def test_drl_never_backpropagates_through_the_vit(backbone):
    stream, requires_grad_flags = Stream(backbone.card, DRLSettings()), []
    for block in backbone.vit.blocks:
        block.norm2.register_forward_hook(lambda _, __, output: requires_grad_flags.append(output.requires_grad))
    assert compute_class_tokens(backbone, [stream], torch.rand(2, 3, 32, 32), DRLSettings()).requires_grad
    assert requires_grad_flags == [False] * backbone.card.depth


@pytest.mark.parametrize("batch_size", [1, 3, 48])
def test_drl_batch_norm_statistics_equal_those_of_the_stage_images(batch_size):
    with create_method_harness("drl", batch_size=batch_size) as harness:
        runner = harness.executor.create_runner(harness.run_plan)
        method, partition = harness.train().method, runner.partition
        indices = partition.get_train_indices(partition.class_ranges[-1])
        with runner.image_provider.open_images(indices) as images:
            class_tokens, features = method._encode_images(images, list(method.streams)), method.embed(images)
    outputs = [
        stream.compute_feature(class_tokens[:, t], class_tokens[:, 0]) for t, stream in enumerate(method.streams, 1)
    ]
    torch.testing.assert_close(features, torch.stack([class_tokens[:, 0], *outputs], 1))
    tokens = sum(x / np.sqrt(np.square(x).mean(0)) for x in (class_tokens[:, 0].numpy(), class_tokens[:, -1].numpy()))
    norm = method.streams.newest.output[0]
    np.testing.assert_allclose(norm.running_mean, tokens.mean(0), atol=1e-2)
    np.testing.assert_allclose(norm.running_var, tokens.var(0, ddof=1), rtol=1e-2)


def test_methods_with_equal_tuning_settings_share_the_tuning_cache(run_method, monkeypatch, cache_directory):
    calls, train = [], tuning.train
    monkeypatch.setattr(tuning, "train", lambda *args, **options: calls.append(train(*args, **options)))
    run_method("aper-adapter", settings={"epochs": 2})
    shards = sorted(cache_directory.glob("features/*/*"))
    run_method("ranpac", settings={"epochs": 2, "projection": 64})
    run_method("ncptm-fm", settings={"epochs": 1, "adapter_epochs": 2, "adapter_batch_size": 48})
    assert (len(calls), sorted(cache_directory.glob("features/*/*"))) == (1, shards)
    run_method("aper-adapter", settings={"epochs": 2}, seed=1)
    assert len(calls) == 2


def test_ncptm_records_collapse_metrics_and_only_fm_has_a_caveat(run_method):
    full_memory, class_memory = (
        run_method(name, settings=get_fast_settings(name)) for name in ("ncptm-fm", "ncptm-cm")
    )
    assert all(set(stage.measures) == {"nc1", "nc2", "nc3"} for stage in full_memory.stages + class_memory.stages)
    assert (full_memory.caveat, class_memory.caveat) == ("stores every training image's feature", "")


def test_results_record_parameter_counts_and_kept_bytes(run_method, backbone):
    vit_size, adapter_size, head_size = backbone.card.parameters, 3 * (32 * 4 + 4 + 4 * 32 + 32), 2 * 32 + 1
    simplecil = run_method("simplecil").stages[-1]
    assert (simplecil.trained_parameters, simplecil.parameters, simplecil.kept_bytes) == (0, vit_size, 5 * 32 * 4)
    aper_stages = run_method("aper-adapter", settings={"epochs": 1, "width": 4}).stages
    assert [stage.trained_parameters for stage in aper_stages] == [adapter_size + head_size, 0, 0]
    assert aper_stages[-1].parameters == vit_size + adapter_size
    assert run_method("finetune", settings={"epochs": 1}).stages[-1].parameters == vit_size + 5 * 33


@pytest.mark.parametrize("method", ["drl", "sdc"])
def test_batch_coupled_loss_gives_same_scores_after_out_of_memory(method, monkeypatch):
    expected, forward, sizes = train_and_score(method), vit_module.forward_vit, set()

    def forward_with_memory_limit(vit, pixels, *args):
        if torch.is_grad_enabled():
            if len(pixels) > 3:
                raise torch.OutOfMemoryError
            sizes.add(len(pixels))
        return forward(vit, pixels, *args)

    monkeypatch.setattr(vit_module, "forward_vit", forward_with_memory_limit)
    torch.testing.assert_close(train_and_score(method), expected, atol=1e-3, rtol=1e-3)
    assert max(sizes) in (2, 3)
