"""Batching of image crops onto the device, and batched inference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cilbench.backbone.encoder import Encoder
from cilbench.data.transforms import CropSpec, Preprocess
from cilbench.features.cache import FeatureCache
from cilbench.features.resampling import ResizeBatch
from cilbench.filesystem import get_cache_directory, hash_json
from cilbench.parallel import get_cpu_count, prefetch_map
from cilbench.runtime.device import Runtime
from cilbench.runtime.memory import retry_on_out_of_memory

MAX_DECODE_THREADS = 16


class ImagePipeline:
    """The preprocessing, runtime and feature caches that all `Images` of a run share.

    Args:
        preprocess: The crop size and normalization.
        runtime: The device and precision.
        cache_directory: The parent directory of the feature caches. Defaults to `features` in the cache directory.
    """

    def __init__(self, preprocess: Preprocess, runtime: Runtime, cache_directory: Path | None = None) -> None:
        self.preprocess, self.runtime = preprocess, runtime
        self.fingerprint = hash_json(preprocess.model_dump(), runtime.precision)
        self.cache_directory = cache_directory or get_cache_directory() / "features"
        self._caches: dict[str, FeatureCache] = {}
        self._batch_size = runtime.inference_batch_size

    def get_cache(self, encoder: Encoder) -> FeatureCache:
        """Return the feature cache of `encoder` for this preprocessing and precision."""
        key = hash_json(encoder.fingerprint, self.fingerprint)
        return self._caches.setdefault(key, FeatureCache(self.cache_directory / key))

    def run_inference(self, network: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Return `network(*inputs)` in fp32, computed under autocast without gradients.

        An out-of-memory error halves the batch size for this call and all later ones.

        Args:
            network: Returns one row per input row, independent of the other rows.
            inputs: Tensors [B, ...] on the device.
        """
        return retry_on_out_of_memory(lambda: self._run_micro_batches(network, inputs), self._reduce_batch_size)

    def iter_batches[Item](
        self, load_crop: Callable[[Item], CropSpec], items: Iterable[Item], batch_size: int, decode_inline: bool
    ) -> Iterator[Tensor]:
        """Return an iterator over normalized batches [B, 3, S, S] on the device.

        Args:
            load_crop: Returns the crop of one item. It may be called on worker threads.
            items: One element per image.
            batch_size: Images per batch. The last batch may be smaller.
            decode_inline: On CUDA, call `load_crop` on the calling thread. If it is cheap, that is faster than worker
                threads, which contend for the GIL with kernel launches.
        """
        # map() is lazy, so `load_crop` runs on the thread that consumes each batch of crops.
        crop_batches = (map(load_crop, item_batch) for item_batch in batched(items, batch_size, strict=False))
        pixel_batches: Iterator[Tensor]
        if self.runtime.device.type == "cuda":
            packed_batches = (
                map(ResizeBatch.from_crops, crop_batches)
                if decode_inline
                else prefetch_map(ResizeBatch.from_crops, crop_batches, min(get_cpu_count(), MAX_DECODE_THREADS))
            )
            pixel_batches = (batch.render(self.runtime) for batch in packed_batches)
        else:  # Few threads suffice: the model needs the cores, and is 100 times slower than Pillow.
            worker_count = 1 + get_cpu_count() // 16
            pixel_batches = map(self.runtime.to_device, prefetch_map(_render_batch, crop_batches, worker_count))
        scale, shift = self._normalization
        return (torch.addcmul(shift, pixels.permute(0, 3, 1, 2).float(), scale) for pixels in pixel_batches)

    def _run_micro_batches(self, network: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        micro_batches = zip(*(tensor.split(self._batch_size) for tensor in inputs), strict=True)
        with torch.no_grad(), self.runtime.pin_precision(), self.runtime.autocast():
            return torch.cat(
                [network(*map(self._pad_batch, tensors))[: len(tensors[0])].float() for tensors in micro_batches]
            )

    def _reduce_batch_size(self) -> bool:
        if self._batch_size == 1:
            return False
        self._batch_size //= 2
        return True

    def _pad_batch(self, batch: Tensor) -> Tensor:
        # Kernel selection, and therefore rounding, depends on the input shape. Padding every batch to the same size
        # makes an image's features independent of the run that computed them.
        if padding_count := self._batch_size - len(batch):
            batch = torch.cat([batch, batch.new_zeros(padding_count, *batch.shape[1:])])
        return batch.contiguous(memory_format=torch.channels_last) if batch.ndim == 4 else batch

    @cached_property
    def _normalization(self) -> tuple[Tensor, Tensor]:
        """The scale and shift [3, 1, 1] that map a uint8 pixel x to (x / 255 − mean) / std."""
        mean, std = torch.tensor([self.preprocess.mean, self.preprocess.std]).view(2, 3, 1, 1)
        return self.runtime.to_device(1 / (255 * std)), self.runtime.to_device(-mean / std)


def _render_batch(crops: Iterable[CropSpec]) -> Tensor:
    return torch.from_numpy(np.array([crop.render() for crop in crops]))
