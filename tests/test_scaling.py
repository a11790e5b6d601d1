"""Channel standardization, class weights and imprinting, against values computed with NumPy and scikit-learn."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import iter_stage_learners
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity
from test_methods import create_method_harness, iter_frozen_features

from cilbench.data.transforms import Preprocess
from cilbench.learning.heads import CosineHead
from cilbench.learning.scaling import compute_channel_scales, compute_class_weights


def test_channel_scales_are_inverse_rms_and_finite_for_a_zero_channel():
    scales = compute_channel_scales(torch.tensor([4.0, 0.25, 0.0]))
    assert scales[:2].tolist() == pytest.approx([0.5, 2], rel=1e-4)
    assert scales[2].item() == pytest.approx((1e-6 * 4.25 / 3) ** -0.5)


@pytest.mark.parametrize(("power", "expected"), [(0, [1, 1]), (0.5, [0.5, 1]), (1, [0.25, 1])])
def test_class_weights_follow_class_sizes(power, expected):
    assert compute_class_weights(torch.tensor([0, 0, 1, 0, 0]), 2, power).tolist() == pytest.approx(expected)


def test_imprinted_weights_point_at_centered_class_means():
    stage = SimpleNamespace(classes=range(2), by_class=lambda rows: rows.split([2, 2]))
    head = CosineHead(2, 2)
    head.imprint_weights(stage, torch.tensor([[2.0, 9], [4, 9], [-3, 1], [-3, 1]]))
    np.testing.assert_allclose(head.weight.detach() * 3**0.5, [[0.6, 0.8], [-0.6, -0.8]], atol=1e-6)


def test_drl_scores_are_cosines_of_features_scaled_by_training_rms():
    with create_method_harness("drl", other_weight=0, frozen_weight=3) as harness:
        runner, learner = harness.executor.create_runner(harness.run_plan), harness.train()
        partition, embeddings = runner.partition, []
        for indices in (partition.train_indices, partition.test_indices):
            with runner.image_provider.open_images(indices) as images:
                embeddings.append(learner.method.embed(images).double().numpy())
        actual = harness.compute_scores(learner)
    (train, test), labels = embeddings, partition.labels[partition.train_indices]

    def compute_cosines(subspace, first_label, label):
        rms = np.sqrt(np.square(train[labels >= first_label, subspace]).mean(0))
        return cosine_similarity(test[:, subspace] / rms, [train[labels == label, subspace].mean(0) / rms])[:, 0]

    expected = [
        compute_cosines(subspace, classes.start, label) + 3 * compute_cosines(0, 0, label)
        for subspace, classes in enumerate(partition.class_ranges, 1)
        for label in classes
    ]
    np.testing.assert_allclose(actual, np.transpose(expected), atol=2e-3)


def test_joint_converges_to_weighted_logistic_regression_on_scaled_features():
    with create_method_harness("joint", epochs=200, batch_size=256, lr=0.05, weight_decay=0) as harness:
        (train, labels), (test, _) = iter_frozen_features(harness)
        actual = harness.compute_scores(harness.train()).softmax(1)
    rms, weights = np.sqrt(np.square(train).mean(0)), np.bincount(labels)[labels] ** -0.5
    reference = LogisticRegression(alpha=100, tol=1e-8).fit(train / rms, labels, weights / weights.mean())
    np.testing.assert_allclose(actual, reference.predict_proba(test / rms), atol=0.01)


@pytest.mark.parametrize(("warm_start", "expected_steps"), [(False, [2, 2, 2]), (True, [2, 4, 6])])
def test_ncptm_module_keeps_its_training_only_with_warm_start(warm_start, expected_steps):
    settings = {"adapter": False, "warm_start": warm_start, "batch_size": 256, "output": 8}
    with create_method_harness("ncptm-fm", **settings) as harness:
        learners = iter_stage_learners(harness.executor.create_runner(harness.run_plan))
        assert [learner.method.head.module[2].num_batches_tracked.item() for learner in learners] == expected_steps


@pytest.mark.parametrize(("name", "min_area", "flips"), [("native", 0.05, {False, True}), ("light", 0.7, {False})])
def test_light_preprocessing_has_large_crops_and_no_flips(name, min_area, flips):
    preprocess, pixels = Preprocess(name=name, size=8, resize=8), np.zeros((200, 200, 3), np.uint8)
    crops = [preprocess.sample_random_crop(pixels, seed) for seed in range(300)]
    assert min(crop.pixels.size for crop in crops) / pixels.size == pytest.approx(min_area, abs=0.02)
    assert {crop.flip for crop in crops} == flips
