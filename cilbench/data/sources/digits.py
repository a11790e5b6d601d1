"""Reader for the 8 × 8 handwritten digits bundled with scikit-learn."""

import numpy as np
lazy from sklearn.datasets import load_digits

from cilbench.data.sources.base import Sample, Source, encode_ppm


def read_source() -> Source:
    """Return all digits, rescaled from 0..16 to 0..255, without a test set."""
    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    samples = [
        Sample(str(index), str(label), False, encode_ppm(pixels))
        for index, (label, pixels) in enumerate(zip(digits.target, images, strict=True))
    ]
    return Source(samples, len(samples), images.nbytes, has_test=False)
