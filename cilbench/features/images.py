"""A method's handle to a set of images. It exposes no labels, file names or other images of the dataset."""

import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from cilbench.backbone.encoder import Encoder
from cilbench.errors import CilbenchError
from cilbench.features.cache import FeatureCache
from cilbench.features.image_cache import ImageCache
from cilbench.features.pipeline import ImagePipeline
from cilbench.filesystem import acquire_lock, hash_json
from cilbench.progress import track_progress

MAX_SHARD_ROWS = 8192
SHARD_INTERVAL_SECONDS = 60  # Bounds the work lost when the process is killed.


class Images:
    """An ordered set of N images, accessible until `close` is called at the end of their stage or evaluation.

    Args:
        keys: The content hash of each image, which is its key in the feature cache.
        read: Returns the encoded bytes of the image at an index of `keys`.
        pipeline: The preprocessing, device and feature caches.
        dataset_name: Scopes the lock in `fill_cache`, so that processes encode different datasets concurrently.
    """

    def __init__(
        self, keys: Sequence[str], read: Callable[[int], bytes], pipeline: ImagePipeline, *, dataset_name: str = ""
    ) -> None:
        self._keys, self._dataset_name = keys, dataset_name
        image_cache = ImageCache(read, pipeline.preprocess, pipeline.runtime.image_cache_bytes)
        self._resources: tuple[ImagePipeline, ImageCache] | None = pipeline, image_cache

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def fingerprint(self) -> str:
        """The hash of the image keys, in order, and of the preprocessing and precision."""
        return hash_json(self._keys, self._pipeline.fingerprint)

    def features(self, encoder: Encoder) -> Tensor:
        """Return the features [N, D] of the center crops, in fp32 on the device. Only uncached ones are computed.

        Args:
            encoder: The backbone, or the result of `Backbone.with_attachment`.
        """
        feature_cache = self._pipeline.get_cache(encoder)
        if feature_cache.load_features(self._keys):
            self._fill_feature_cache(feature_cache, encoder)
        return torch.from_numpy(feature_cache.get_features(self._keys)).to(self._pipeline.runtime.device)

    def map(self, network: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """Return the outputs [N, ...] of a network on the center crops, in fp32, without gradients or caching.

        Args:
            network: Called per batch as `network(pixels, *rows)`.
            *rows: Tensors [N, ...] with one row per image, split into the same batches as the pixels.
        """
        return torch.cat(list(self._run_inference(range(len(self)), network, "Encoding", rows)))

    def fill_cache(self, encoder: Encoder) -> None:
        """Compute and cache the missing features of `encoder`, after any other process that is doing the same."""
        self._fill_feature_cache(self._pipeline.get_cache(encoder), encoder)

    def count_uncached(self, encoder: Encoder) -> int:
        """Return the number of distinct images that have no cached feature for `encoder`."""
        return len(self._pipeline.get_cache(encoder).find_missing_keys(self._keys))

    def iter_augmented_batches(self, indices: Sequence[int], seeds: Sequence[int], batch_size: int) -> Iterator[Tensor]:
        """Return an iterator over normalized batches [B, 3, S, S] of randomly cropped and flipped images.

        Args:
            indices: The images, in order.
            seeds: The augmentation seed for each element of `indices`.
            batch_size: Images per batch. The last batch may be smaller.
        """
        return self._pipeline.iter_batches(
            lambda index_and_seed: self._image_cache.load_random_crop(*index_and_seed),
            zip(indices, seeds, strict=True),
            batch_size,
            self._image_cache.is_cheap_to_load(indices, augmented=True),
        )

    def clear_image_cache(self) -> None:
        """Free the decoded pixels that `iter_augmented_batches` keeps between epochs."""
        self._image_cache.clear()

    def close(self) -> None:
        """Release the image keys, the reader and the decoded pixels. Later access raises CilbenchError."""
        self._keys, self._resources = [], None

    @property
    def _pipeline(self) -> ImagePipeline:
        return self._get_resources()[0]

    @property
    def _image_cache(self) -> ImageCache:
        return self._get_resources()[1]

    def _get_resources(self) -> tuple[ImagePipeline, ImageCache]:
        if self._resources is None:
            raise CilbenchError(
                "The method accessed the images of an earlier stage or evaluation, which the protocol forbids."
            )
        return self._resources

    def _fill_feature_cache(self, feature_cache: FeatureCache, encoder: Encoder) -> None:
        with acquire_lock(str(feature_cache.directory), self._dataset_name, description="computing these features"):
            self._encode_to_cache(feature_cache.load_features(self._keys), encoder, feature_cache)

    def _run_inference(
        self, indices: Sequence[int], network: Callable[..., Tensor], label: str, rows: Sequence[Tensor] = ()
    ) -> Iterator[Tensor]:
        pipeline, image_cache = self._get_resources()
        batch_size = pipeline.runtime.inference_batch_size
        with track_progress(label, len(indices)) as advance:
            decode_inline = image_cache.is_cheap_to_load(indices, augmented=False)
            batches = pipeline.iter_batches(image_cache.load_center_crop, indices, batch_size, decode_inline)
            for inputs in zip(batches, *(tensor.split(batch_size) for tensor in rows), strict=True):
                yield pipeline.run_inference(network, inputs)
                advance(len(inputs[0]))

    def _encode_to_cache(self, keys: Sequence[str], encoder: Encoder, feature_cache: FeatureCache) -> None:
        index_by_key = {key: index for index, key in enumerate(self._keys)}
        pending_batches: list[Tensor] = []
        written_count, last_write_time = 0, time.monotonic()

        def flush_shard() -> None:
            nonlocal written_count, last_write_time
            features = torch.cat(pending_batches).cpu().numpy()
            pending_batches.clear()
            feature_cache.write_shard(keys[written_count : written_count + len(features)], features)
            written_count, last_write_time = written_count + len(features), time.monotonic()

        try:
            for batch in self._run_inference([index_by_key[key] for key in keys], encoder, "Features"):
                pending_batches.append(batch)
                is_shard_full = len(pending_batches) * len(batch) >= MAX_SHARD_ROWS
                if is_shard_full or time.monotonic() - last_write_time >= SHARD_INTERVAL_SECONDS:
                    flush_shard()
        finally:  # Also saves the completed batches after an exception or KeyboardInterrupt.
            if pending_batches:
                flush_shard()
