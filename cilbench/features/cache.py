"""The on-disk feature cache: Parquet shards with the columns `image` (the image key) and `feature`."""

import uuid
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cilbench.errors import reraise_resource_error
from cilbench.filesystem import open_atomic
from cilbench.parallel import get_cpu_count, prefetch_map
from cilbench.progress import log_message


class FeatureCache:
    """The cached features of one encoder under one preprocessing and precision.

    Shards are immutable and uniquely named, so concurrent processes can share the directory without a lock.

    Args:
        directory: The shard directory. It is created on the first write.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._shard_by_key: dict[str, Path] = {}  # Keys that are indexed but not loaded.
        self._indexed_shards: set[Path] = set()
        self._features: dict[str, np.ndarray] = {}

    def find_missing_keys(self, keys: Iterable[str]) -> list[str]:
        """Return the distinct `keys` that are in no shard. Only the `image` column is read."""
        unindexed_keys = [key for key in keys if key not in self._features and key not in self._shard_by_key]
        if unindexed_keys:
            for shard in sorted(set(self.directory.glob("*.parquet")) - self._indexed_shards):
                self._indexed_shards.add(shard)
                if table := self._read_shard(shard, ["image"]):
                    self._shard_by_key.update(dict.fromkeys(table["image"].to_pylist(), shard))
        return [key for key in dict.fromkeys(unindexed_keys) if key not in self._shard_by_key]

    def load_features(self, keys: Sequence[str]) -> list[str]:
        """Load the cached features of `keys` into memory, and return the distinct keys that have none."""
        self.find_missing_keys(keys)
        shards = sorted({self._shard_by_key.pop(key) for key in keys if key in self._shard_by_key})
        for table in prefetch_map(partial(self._read_shard, columns=["image", "feature"]), shards, get_cpu_count()):
            if table:
                shard_keys, values = table["image"].to_pylist(), table["feature"].combine_chunks().values
                self._features.update(zip(shard_keys, np.from_dlpack(values).reshape(len(shard_keys), -1), strict=True))
                for key in shard_keys:
                    self._shard_by_key.pop(key, None)
        return [key for key in dict.fromkeys(keys) if key not in self._features]

    def get_features(self, keys: Sequence[str]) -> np.ndarray:
        """Return the features [N, D] of `keys`, each of which was loaded or written through this object."""
        return np.array([self._features[key] for key in keys])

    def write_shard(self, keys: Sequence[str], features: np.ndarray) -> None:
        """Atomically write a new shard, and keep its features in memory.

        Args:
            keys: N image keys.
            features: [N, D], in the order of `keys`.
        """
        feature_column = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
        shard = self.directory / f"{uuid.uuid4().hex}.parquet"
        with open_atomic(shard) as file:
            table = pa.table({"image": keys, "feature": feature_column})
            # Compression and dictionary encoding do not shrink features. Page checksums detect bit flips.
            pq.write_table(table, file, compression="none", use_dictionary=False, write_page_checksum=True)
        self._indexed_shards.add(shard)
        self._features.update(zip(keys, features, strict=True))

    def _read_shard(self, shard: Path, columns: list[str]) -> pa.Table | None:
        """Return None if the shard is missing or corrupt. A corrupt shard is deleted."""
        try:
            with pq.ParquetFile(shard, page_checksum_verification=True) as file:
                return file.read(columns, use_threads=False).select(columns)
        except FileNotFoundError:
            return None
        except (pa.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
            reraise_resource_error(error)
            log_message(f"Cache shard {shard} is corrupt; its features will be recomputed")
            shard.unlink(missing_ok=True)
            return None
