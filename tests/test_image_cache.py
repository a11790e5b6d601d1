import io
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from cilbench import CilbenchError
from cilbench.data.transforms import Preprocess
from cilbench.features.image_cache import ImageCache
from cilbench.features.images import Images
from cilbench.features.pipeline import ImagePipeline
from cilbench.runtime.device import Runtime

PREPROCESS = Preprocess.from_paper_protocol(64)
IMAGE_BYTES = 64 * 64 * 3


def encode_noise_image(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("capacity_bytes", "expected_reads"), [(0, [0, 1, 2]), (3 * IMAGE_BYTES - 1, [2]), (3 * IMAGE_BYTES, [])]
)
def test_second_epoch_decodes_only_images_beyond_capacity(capacity_bytes, expected_reads):
    read_image = Mock(side_effect=encode_noise_image)
    image_cache = ImageCache(read_image, PREPROCESS, capacity_bytes)
    first_epoch, second_epoch = (
        [image_cache.load_random_crop(index, 7).render() for index in range(3)] for _ in range(2)
    )
    assert [call.args[0] for call in read_image.call_args_list] == [0, 1, 2, *expected_reads]
    assert np.array_equal(first_epoch, second_epoch)


def test_large_file_is_cheap_to_load_only_while_cached():
    image_cache = ImageCache(encode_noise_image, PREPROCESS, IMAGE_BYTES)
    for _ in range(2):  # The second iteration checks that clear() restores the capacity.
        assert image_cache.is_cheap_to_load([0], augmented=True) is False
        image_cache.load_random_crop(0, 7)
        assert image_cache.is_cheap_to_load([0], augmented=True) is True
        assert image_cache.is_cheap_to_load([0], augmented=False) is False
        image_cache.clear()


def test_batch_iterator_raises_after_images_are_closed():
    images = Images(["a"], encode_noise_image, ImagePipeline(PREPROCESS, Runtime.from_options("cpu")))
    batches = images.iter_augmented_batches([0], [7], 1)
    images.close()
    with pytest.raises(CilbenchError, match="earlier stage"):
        next(batches)
