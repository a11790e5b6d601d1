"""A bit-exact implementation of Pillow's resize in tensor operations, for CUDA.

Resizing with Pillow on worker threads cannot keep up with a GPU, because of GIL contention. Pillow filters
horizontally, rounds to 8 bits, then filters vertically. In each pass an output pixel is the sum of K adjacent input
pixels with fixed-point weights (the filter taps).

Shapes: B crops of output size S, with at most H source rows each and P source pixels in total.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cilbench.data.transforms import CropSpec
from cilbench.runtime.device import Runtime

PRECISION_BITS = 22  # Pillow's weights are multiples of 2⁻²².
MAX_SOURCE_SIZE = 896  # Larger crops are resized by Pillow, because the whole batch would be padded to their size.


class ResizeBatch(NamedTuple):
    """The source pixels and filter taps of a batch of crops, packed into host arrays."""

    pixels: np.ndarray  # [P, 3], all crops concatenated
    row_offsets: np.ndarray  # [B, H, 1], the index in `pixels` of each row's first pixel
    horizontal_taps: np.ndarray  # [B, S, 1 + K], in the format of `_compute_taps`
    vertical_taps: np.ndarray

    @classmethod
    def from_crops(cls, crops: Iterable[CropSpec]) -> Self:
        """Pack `crops`, which must have the same output size."""
        crops = [
            crop if max(crop.pixels.shape) <= MAX_SOURCE_SIZE else CropSpec.from_square(crop.render()) for crop in crops
        ]
        heights, widths = np.array([crop.pixels.shape[:2] for crop in crops]).T[..., None]
        crop_offsets = (heights * widths).cumsum(0) - heights * widths
        return cls(
            np.concatenate([crop.pixels.reshape(-1, 3) for crop in crops]),
            (crop_offsets + widths * np.arange(heights.max()))[..., None],
            _pad_and_stack([_get_axis_taps(crop, 0)[:: -1 if crop.flip else 1] for crop in crops]),
            _pad_and_stack([_get_axis_taps(crop, 1) for crop in crops]),
        )

    def render(self, runtime: Runtime) -> Tensor:
        """Return the resized crops [B, S, S, 3] in uint8, computed on the device of `runtime`."""
        pixels, row_offsets, x_taps, y_taps = (runtime.to_device(torch.from_numpy(array)) for array in self)
        batch_size, height, _ = row_offsets.shape
        rows = _apply_filter(pixels, row_offsets + x_taps[:, None, :, 0], x_taps[:, None, :, 1:])  # [B, H, S, 3]
        first_row_indices = height * torch.arange(batch_size, device=runtime.device)[:, None]
        resized = _apply_filter(rows.view(batch_size * height, -1), first_row_indices + y_taps[..., 0], y_taps[..., 1:])
        return resized.unflatten(-1, (-1, 3))


def _apply_filter(source: Tensor, start_indices: Tensor, weights: Tensor) -> Tensor:
    """Return Σₖ weights[…, k] · source[start_indices + k], rounded to uint8."""
    total = weights.new_full((*start_indices.shape, source.shape[1]), 1 << (PRECISION_BITS - 1))
    for k, weight in enumerate(weights.split(1, -1)):
        # A clamped index either has zero weight or belongs to a padding row, whose output is unused.
        total.addcmul_(source[(start_indices + k).clamp_(max=len(source) - 1)], weight)
    return total.bitwise_right_shift_(PRECISION_BITS).clamp_(0, 255).to(torch.uint8)


def _get_axis_taps(crop: CropSpec, axis: int) -> np.ndarray:
    """Return the taps [S, 1 + K] along `axis`: 0 is horizontal and 1 is vertical."""
    taps = _compute_taps(crop.pixels.shape[1 - axis], crop.resized_size[axis], crop.resampling)
    return taps[crop.offset[axis] : crop.offset[axis] + crop.size]


@lru_cache(4096)
def _compute_taps(input_size: int, output_size: int, resampling: Image.Resampling) -> np.ndarray:
    """Return each output pixel's first input index and K weights, by resizing an identity matrix with Pillow."""
    identity = Image.fromarray(np.eye(input_size, dtype=np.int32) << PRECISION_BITS)
    weights = np.asarray(identity.resize((output_size, input_size), resampling)).T
    start_indices, end_indices = (weights != 0).argmax(1), input_size - (weights[:, ::-1] != 0).argmax(1)
    tap_count = (end_indices - start_indices).max()
    padded_weights = np.pad(weights, ((0, 0), (0, tap_count)))
    band = np.take_along_axis(padded_weights, start_indices[:, None] + np.arange(tap_count), 1)
    return np.column_stack([start_indices, band]).astype(np.int32)


def _pad_and_stack(tap_tables: list[np.ndarray]) -> np.ndarray:
    stacked = np.zeros((len(tap_tables), len(tap_tables[0]), max(taps.shape[1] for taps in tap_tables)), np.int32)
    for padded_taps, taps in zip(stacked, tap_tables, strict=True):
        padded_taps[:, : taps.shape[1]] = taps
    return stacked
