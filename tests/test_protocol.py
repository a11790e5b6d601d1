"""Metrics, the train/validation/test partition, and preprocessing."""

import numpy as np
import pytest
import torch
from helpers import make_result
from PIL import Image
from pytest import approx
from timm.data.transforms_factory import transforms_imagenet_eval

from cilbench.data.sampling import select_holdout
from cilbench.data.store import ImageStore
from cilbench.data.transforms import Preprocess, sample_crop_box
from cilbench.experiment.evaluation import count_correct
from cilbench.experiment.protocol import StagePartition
from cilbench.results.metrics import METRICS, compute_accuracy_matrix


def test_metrics_match_manually_computed_values():
    #            task 1 (10 images)  task 2 (20)  task 3 (70)
    # stage 1           80%
    # stage 2           90%              50%
    # stage 3           60%              55%          90%
    result = make_result([[8], [9, 10], [6, 11, 63]], total=[10, 20, 70])
    assert compute_accuracy_matrix(result) == [[80], [90, 50], [60, 55, 90]]
    assert result.curve == approx([80, 100 * 19 / 30, 80])
    values = {name: metric.compute(result) for name, metric in METRICS.items()}
    assert values == approx({
        "average": (160 + 190 / 3) / 3, "last": 80, "forgetting": (30 - 5) / 2, "backward-transfer": (-20 + 5) / 2,
        "top5": 100, "time": 1.5, "parameters": 86, "trained": 1, "memory": 3, "kept": 2,
    })  # fmt: skip


def test_correct_predictions_are_grouped_by_stage_of_true_label():
    scores = torch.tensor([7.0, 6, 5, 4, 3, 2, 1]).expand(4, -1)
    counts = count_correct(scores, np.array([0, 1, 4, 6]), [range(2), range(2, 7)])
    assert counts == {"correct": [1, 0], "top5": [2, 1], "total": [2, 2]}


def test_validation_set_is_seed_independent_and_excludes_test_images(synthetic_dataset):
    store = ImageStore(synthetic_dataset)

    def make_partition(**options):
        return StagePartition.from_spec(make_result(split="B0Inc2", validation=True, **options).spec, store)

    full, few_shot = make_partition(), make_partition(seed=5, shots=2)
    assert full.test_indices.tolist() == few_shot.test_indices.tolist()
    assert sorted([*full.train_indices, *full.test_indices]) == np.flatnonzero(~store.is_test).tolist()
    assert set(few_shot.train_indices) <= set(full.train_indices)
    assert np.bincount(store.labels[few_shot.train_indices]).tolist() == [2, 2, 1, 2, 2]


@pytest.mark.parametrize("seed", range(20))
def test_adding_images_preserves_existing_holdout_assignments(seed):
    rng = np.random.default_rng(seed)
    hash_values, labels = rng.random(60), rng.integers(8, size=60)
    previous_mask = select_holdout(hash_values[:20], labels[:20])
    is_held_out = select_holdout(hash_values, labels, np.concatenate([previous_mask, np.full(40, -1)]))
    assert is_held_out[:20].tolist() == previous_mask.tolist()
    assert set(labels[~is_held_out]) == set(labels)


@pytest.mark.parametrize(("width", "height"), [(32, 32), (500, 375), (333, 1001), (257, 255)])
def test_paper_and_native_preprocessing_match_timm(width, height):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    for preprocess, crop_fraction in (
        (Preprocess.from_paper_protocol(224), 0.875),
        (Preprocess(name="native", size=224, resize=248), 0.9),
    ):
        reference = transforms_imagenet_eval(224, crop_fraction, interpolation="bicubic", use_prefetcher=True)
        assert np.array_equal(preprocess.get_center_crop(image).render(), reference(image).permute(1, 2, 0))


def test_random_crops_are_in_bounds_and_cover_area_and_ratio_ranges():
    rng = np.random.default_rng(0)
    left, top, right, bottom = np.array([sample_crop_box(400, 300, rng) for _ in range(3000)]).T
    area, ratio = (right - left) * (bottom - top) / 120_000, (right - left) / (bottom - top)
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 400, 300)
    assert (area.min(), area.max(), ratio.min(), ratio.max()) == approx((0.05, 1, 3 / 4, 4 / 3), rel=0.05)
