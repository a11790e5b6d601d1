import numpy as np
import pytest
import torch
from PIL import Image

from cilbench.data.transforms import Preprocess, sample_crop_box
from cilbench.features.pipeline import ImagePipeline
from cilbench.features.resampling import ResizeBatch
from cilbench.runtime.device import Runtime

IMAGE_SIZES = [(32, 32), (1, 1), (1, 200), (3, 150), (224, 224), (97, 41), (500, 375), (1400, 900), (3000, 20)]


def make_noise_image(width, height, rng):
    """Many pixels are saturated, so that a filter's negative lobes overshoot the uint8 range."""
    return Image.fromarray(rng.integers(-128, 384, size=(height, width, 3)).clip(0, 255).astype(np.uint8))


def iter_crops(interpolation, seed):
    rng = np.random.default_rng(seed)
    preprocess = Preprocess(name="native", size=224, resize=248, interpolation=interpolation)
    for size in IMAGE_SIZES + rng.integers(1, 260, size=(4, 2)).tolist():
        yield preprocess.get_center_crop(image := make_noise_image(*size, rng))
        yield preprocess.sample_random_crop(preprocess.downscale_for_augmentation(image), int(rng.integers(2**63)))


@pytest.mark.parametrize(("seed", "interpolation"), list(enumerate(["bicubic", "bilinear", "lanczos", "nearest"])))
def test_resize_batch_is_bit_identical_to_pillow(interpolation, seed):
    crops = list(iter_crops(interpolation, seed))
    assert np.array_equal(
        ResizeBatch.from_crops(crops).render(Runtime.from_options("cpu")), [crop.render() for crop in crops]
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_crop_equals_resized_crop_then_flip(seed):
    image, rng = make_noise_image(90, 60, np.random.default_rng(0)), np.random.default_rng(seed)
    expected = np.asarray(image.crop(sample_crop_box(90, 60, rng)).resize((224, 224), Image.Resampling.BILINEAR))
    crop = Preprocess.from_paper_protocol(224).sample_random_crop(np.asarray(image), seed)
    assert np.array_equal(crop.render(), expected[:, ::-1] if rng.random() < 0.5 else expected)


@pytest.mark.gpu
@pytest.mark.parametrize("decode_inline", [True, False])
def test_cuda_batches_equal_cpu_batches(decode_inline):
    pipelines = (
        ImagePipeline(Preprocess.from_paper_protocol(224), Runtime.from_options(device)) for device in ("cpu", "cuda")
    )
    batches = (
        pipeline.iter_batches(lambda crop: crop, iter_crops("bicubic", 0), 5, decode_inline) for pipeline in pipelines
    )
    for cpu_batch, cuda_batch in zip(*batches, strict=True):
        assert torch.equal(cpu_batch, cuda_batch.cpu())
