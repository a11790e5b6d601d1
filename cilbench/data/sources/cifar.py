"""Reader for the CIFAR-100 release: the pickles `train`, `test` and `meta`."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from cilbench.data.sources.base import Sample, Source, check_size, encode_ppm
from cilbench.data.sources.containers import Container
from cilbench.errors import CilbenchError


def find_batches(container: Container, checksums: Mapping[str, str]) -> dict[str, str]:
    """Return the member name of each batch, or an empty dict if any batch is missing.

    Args:
        container: The directory or archive to search, at any depth.
        checksums: The expected MD5 by batch name. Only the names are used.
    """
    members = {basename: name for name in container.sizes if (basename := name.rpartition("/")[2]) in checksums}
    return members if len(members) == len(checksums) else {}


def read_source(container: Container, batch_members: Mapping[str, str], checksums: Mapping[str, str]) -> Source:
    """Verify and unpickle the batches, and return their images with the fine labels.

    Args:
        container: The directory or archive.
        batch_members: The result of `find_batches`.
        checksums: The expected MD5 by batch name.
    """

    def load_batch(member: str, expected_md5: str) -> Any:
        check_size(member, container.sizes[member])
        data = container.read(member)
        # Unpickling executes code, so only the published bytes are accepted.
        if (actual_md5 := hashlib.md5(data, usedforsecurity=False).hexdigest()) != expected_md5:
            raise CilbenchError(
                f"{member} in {container.path} is not the published file (expected MD5 {expected_md5}, "
                f"got {actual_md5}), so it was not unpickled.\nDownload it again."
            )
        return pickle.loads(data, encoding="latin1")

    batches = {name: load_batch(member, checksums[name]) for name, member in batch_members.items()}
    classes = batches.pop("meta")["fine_label_names"]

    def iter_samples() -> Iterator[Sample]:
        for subset, batch in batches.items():
            images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            for name, label, pixels in zip(batch["filenames"], batch["fine_labels"], images, strict=True):
                yield Sample(f"{subset}/{classes[label]}/{name}", classes[label], subset == "test", encode_ppm(pixels))

    sample_count = sum(len(batch["data"]) for batch in batches.values())
    size_bytes = sum(batch["data"].nbytes for batch in batches.values())
    return Source(iter_samples(), sample_count, size_bytes, has_test=True)
