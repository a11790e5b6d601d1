"""Compares each equation with closed-form values or with a reference implementation."""

from math import e, exp, log, sqrt
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from torch import tensor

from cilbench.backbone.forward import Attention
from cilbench.learning import ridge
from cilbench.learning.losses import LossSettings, margin_ce_loss
from cilbench.learning.replay import ClassGaussians
from cilbench.learning.settings import Schedule
from cilbench.learning.subspaces import complete_prototypes, compute_reweighted_scores
from cilbench.methods import coda_prompt, fecam, lwf, sdc
from cilbench.methods.drl.settings import DRLSettings
from cilbench.methods.drl.stream import StreamBlock, apply_attention_batched, apply_transfer_gate, mix_tokens
from cilbench.methods.ncptm import collapse


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def test_margin_ce_matches_closed_form():
    positive, negative = -log(e**3 / (e**3 + e**2)), -log(e**-2 / (e**-2 + e**1 + e**-1))
    z, labels = tensor([[1.0, 3, -1]]), tensor([1])
    assert LossSettings(loss="margin-ce").classification_loss(z, labels) == approx(positive + 2 * negative)
    reversed_sign = LossSettings(loss="margin-ce", negative_anchor="+k").classification_loss(z, labels)
    assert reversed_sign == approx(positive - 2 * log(e**2 / (e**2 + e**1 + e**-1)))


def test_margin_ce_with_one_class_has_only_the_positive_term():
    z = tensor([[2.0]], requires_grad=True)
    (loss := margin_ce_loss(z, tensor([0]), 2, -2, 2)).backward()
    assert (loss.item(), z.grad.item()) == approx((log(2), -0.5))


def test_ce_plus_bce_matches_closed_form():
    loss = LossSettings(loss="ce+bce").classification_loss(tensor([[0.0, log(3)]]), tensor([1]))
    assert loss == approx(-log(3 / 4) - (log(1 / 2) + log(3 / 4)) / 2)


def test_learning_rate_matches_cosine_annealing_lr():
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for epoch in range(5):
        assert Schedule(lr=0.1, epochs=5).get_learning_rate(epoch) == approx(scheduler.get_last_lr()[0])
        assert Schedule(lr=0.1, epochs=5, lr_decay="none").get_learning_rate(epoch) == 0.1
        optimizer.step()
        scheduler.step()


def test_transfer_gate_interpolates_between_stream_and_source():
    assert apply_transfer_gate(tensor([1.0, 1, 1]), tensor([5.0, 5, 5]), tensor([0, 0.25, 1])).tolist() == [1, 2, 5]


@pytest.mark.parametrize("materialize", [True, False])
def test_mix_tokens_applies_each_attention_head_to_its_channels(materialize):
    swap, average = [[0.0, 100], [100, 0]], [[0.0, 0], [0, 0]]  # queries; the keys are the identity matrix
    attention = Attention(tensor([[swap, average]]), torch.eye(2).repeat(1, 2, 1, 1), materialize=materialize)
    values = tensor([[[1.0, 2, 10, 20], [3, 4, 30, 40]]])
    assert mix_tokens(attention, values).tolist() == [[[3, 4, 20, 30], [1, 2, 20, 30]]]


@pytest.mark.parametrize("row_count", [7, 1])
def test_batched_stream_attention_matches_per_stream_attention(row_count):
    torch.manual_seed(row_count)
    blocks = [StreamBlock(12, DRLSettings(width=5), gated=False) for _ in range(3)]
    bottlenecks = [torch.randn(2, 7, 5, requires_grad=block is blocks[-1]) for block in blocks]
    attention = Attention(torch.randn(2, 3, row_count, 4), torch.randn(2, 3, 7, 4), materialize=True)
    batched = torch.stack(list(apply_attention_batched(blocks, bottlenecks, attention)))
    unbatched = torch.stack(
        [block.apply_attention(bottleneck, attention) for block, bottleneck in zip(blocks, bottlenecks, strict=True)]
    )
    torch.testing.assert_close(batched, unbatched)
    inputs = [bottlenecks[-1], *blocks[-1].adapter[-1].parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(u.square().sum(), inputs) for u in (batched, unbatched)))


def test_complete_prototypes_weights_new_classes_by_similarity_in_old_subspace():
    means = tensor([[[1.0, 0], [0, 0]], [[2, 0], [10, 0]], [[0, 3], [0, 10]]])  # cosines to class 0: 1 and 0
    completed = complete_prototypes(means, [range(1), range(1, 3)])
    assert completed[0, 1].tolist() == approx([10 * e / (e + 1), 10 / (e + 1)])
    assert torch.equal(completed[1:], means[1:])


def test_reweighted_scores_match_reference():
    features, means = torch.randn(4, 3, 5), torch.randn(6, 3, 5)
    cos = torch.cosine_similarity(features[:, None], means, dim=-1)  # [N, C, T]
    expected = [[row[c, c // 2] + 0.4 / 2 * (row[c].sum() - row[c, c // 2]) for c in range(6)] for row in cos]
    stages = [range(2), range(2, 4), range(4, 6)]
    torch.testing.assert_close(compute_reweighted_scores(features, means, stages, 0.4), tensor(expected))


@pytest.mark.parametrize("class_count", [2, 3, 16, 300])
def test_simplex_etf_has_equiangular_unit_vectors(class_count):
    frame = collapse.build_simplex_etf(torch.linalg.qr(torch.randn(300, 300)).Q[:class_count])
    torch.testing.assert_close(
        frame @ frame.T, (class_count * torch.eye(class_count) - 1) / (class_count - 1), atol=1e-5, rtol=0
    )


def test_logsum_loss_matches_closed_form():
    outputs, targets = tensor([[1.0, 2], [0, -1]]), tensor([[0.0, 0], [0, 2]])
    assert collapse.logsum_loss(outputs, targets, 4) == approx(log(1 + 16 + 81))
    assert collapse.logsum_loss(outputs, targets, 1) == approx(log(1 + 2 + 3))


def test_mixup_cross_entropy_matches_closed_form():
    # Each mixed row has probability 0.9 for its own class, whose target weight is 0.75.
    logits = tensor([[2 * log(9), 0], [0, 2 * log(9)]])
    loss = collapse.mixup_cross_entropy(logits, tensor([0, 1]), tensor(0.75))
    assert loss == approx(-0.75 * log(0.9) - 0.25 * log(0.1))


def test_mixup_weight_has_moments_of_arcsine_distribution():
    samples = torch.stack([collapse.sample_mixup_weight(torch.device("cpu")) for _ in range(3000)])
    assert (samples.mean().item(), samples.var().item()) == approx((1 / 2, 1 / 8), rel=0.04)


def test_collapse_metrics_match_closed_form():
    frame, labels = collapse.build_simplex_etf(torch.eye(4)[:3]), tensor([0, 1, 2, 0, 1, 2])
    assert collapse.compute_collapse_metrics(frame[labels], labels, frame) == approx(
        {"nc1": 0, "nc2": 0, "nc3": 0}, abs=1e-6
    )
    # In one dimension: class means ±2, so Σ_B = 4, and Σ_W = 1. The classifier weights have the opposite sign.
    metrics = collapse.compute_collapse_metrics(
        tensor([[1.0], [3], [-1], [-3]]), tensor([0, 0, 1, 1]), tensor([[-1.0], [1]])
    )
    assert metrics == approx({"nc1": 1 / 4 / 2, "nc2": 0, "nc3": 2})


def test_gaussian_samples_match_class_moments_at_any_rank():
    class_features = [torch.randn(count, 4) * 2 + 5 for count in (1, 3, 50)]
    gaussians = ClassGaussians(range(7, 10))
    gaussians.fit_features(SimpleNamespace(by_class=lambda _: class_features), torch.cat(class_features))
    features, labels = gaussians.sample_features(40_000)
    for label, reference in enumerate(class_features, 7):
        samples, covariance = features[labels == label], reference.T.cov() if len(reference) > 1 else torch.zeros(4, 4)
        torch.testing.assert_close(samples.mean(0), reference.mean(0), atol=0.06, rtol=0)
        torch.testing.assert_close(samples.T.cov(), covariance, atol=0.2, rtol=0)


@pytest.mark.parametrize("row_count", [12, 25, 27, 90])  # the dual form is used up to 25 rows
def test_ridge_validation_errors_match_direct_solve(monkeypatch, row_count):
    monkeypatch.setattr(ridge, "BLOCK_SIZE", 8)
    monkeypatch.setattr(ridge, "CHUNK_ROWS", 7)
    x, y, train_count = torch.randn(row_count, 20), torch.randn(row_count, 3), row_count * 4 // 5
    h, t = x.tanh().double().numpy(), y.double().numpy()
    a, b = h[:train_count], t[:train_count]
    solutions = (np.linalg.solve(a.T @ a + penalty * np.eye(20), a.T @ b) for penalty in (0.01, 1, 100))
    expected = [((h[train_count:] @ w - t[train_count:]) ** 2).sum() for w in solutions]
    assert ridge.compute_validation_errors(torch.tanh, x, y, train_count, [0.01, 1, 100]).tolist() == approx(
        expected, rel=1e-4
    )


def test_ridge_validation_error_is_infinite_for_singular_system():
    errors = ridge.compute_validation_errors(torch.relu, torch.ones(4, 16), torch.ones(4, 1), 3, [1e-30, 16])
    assert errors.tolist() == approx([torch.inf, (1 - 48 / 64) ** 2])


def test_ridge_projects_at_most_chunk_rows_at_once(monkeypatch):
    monkeypatch.setattr(ridge, "CHUNK_ROWS", 7)
    sizes = []
    ridge.compute_validation_errors(
        lambda x: sizes.append(len(x)) or x, torch.randn(90, 5), torch.randn(90, 2), 72, [1]
    )
    assert max(sizes) == 7


@pytest.mark.parametrize("width", [21, 24])
def test_incremental_blocked_ridge_matches_direct_solve(monkeypatch, width):
    monkeypatch.setattr(ridge, "BLOCK_SIZE", 8)
    h, y = torch.randn(30, width), torch.block_diag(torch.randn(10, 2), torch.randn(20, 3))
    regression = ridge.RidgeRegression(width)
    regression.accumulate_statistics(h[:10], y[:10, :2])
    regression.accumulate_statistics(h[10:], y[10:])
    regression.solve(3)
    torch.testing.assert_close(regression.weights, torch.linalg.solve(h.T @ h + 3 * torch.eye(width), h.T @ y))


@pytest.mark.parametrize("rank", [2, 6])
def test_fecam_distance_uses_shrunk_correlation_matrix(rank):
    factor, offsets = torch.randn(rank, 6), torch.randn(5, 6)
    covariance = (factor.T @ factor).double().numpy()
    covariance += 0.5 * covariance.diagonal().mean() * np.eye(6)
    inverse = np.linalg.inv(covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal())))
    expected = [x @ inverse @ x for x in offsets.numpy()]
    assert fecam.compute_mahalanobis(offsets, factor, 0.5).tolist() == approx(expected, rel=1e-4)


def test_lwf_distillation_loss_matches_closed_form():
    teacher, student = tensor([[4 * log(3), 0]]), tensor([[0, 4 * log(4)]])  # odds 3:1 and 1:4 at τ = 4
    assert lwf.distillation_loss(student, teacher, 4) == approx(-0.75 * log(0.2) - 0.25 * log(0.8))


def test_sdc_triplet_loss_matches_closed_form():
    # The anchors at 0 and 3 each have d₊ = 3, with d₋ = 2, 9 and 1, 6. Those at 2 and 9 have no positive.
    points, labels = tensor([[0.0], [3], [2], [9]]), tensor([0, 0, 1, 2])
    assert sdc.triplet_loss(points, labels, 0.5) == approx((1.5 + 0 + 2.5 + 0) / 4)
    assert sdc.triplet_loss(points[:2], labels[:2], 0.5) == sdc.triplet_loss(points[2:], labels[2:], 0.5) == 0


def test_sdc_drift_matches_closed_form():
    old_features, new_features = tensor([[0.2, 0], [0, 0.4]]), tensor([[1.2, 0], [0, 1.4]])
    weight = exp(-0.5) / (exp(-0.5) + exp(-2))
    assert sdc.estimate_drift(torch.zeros(1, 2), old_features, new_features, 0.2)[0].tolist() == approx(
        [weight, 1 - weight]
    )


@pytest.mark.parametrize("existing_count", [0, 3, 40])
def test_new_coda_components_are_orthonormal_at_any_pool_size(existing_count):
    existing_rows = torch.randn(2, existing_count, 8) / sqrt(8)
    new_rows = coda_prompt.sample_orthonormal_rows(existing_rows, 3)
    torch.testing.assert_close(new_rows @ new_rows.mT, torch.eye(3).expand(2, 3, 3), atol=1e-5, rtol=0)
    assert ((new_rows @ existing_rows[:, -5:].mT).abs() < 1e-5).all()
