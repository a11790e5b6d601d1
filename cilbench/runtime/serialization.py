"""Hashing of state dicts, and safetensors files with checksums."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from cilbench.errors import CilbenchError, reraise_resource_error
from cilbench.filesystem import hash_json, write_atomic

StateDict = Mapping[str, Tensor]


class CorruptFileError(CilbenchError):
    """A tensor file is missing, cannot be parsed, or fails its checksum."""


def hash_tensors(tensors: StateDict) -> str:
    """Return a 16-digit hash of the names, dtypes, shapes and values of `tensors`, independent of order and device."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.numel():
            # view(-1) would keep the arbitrary stride of a one-element tensor, which view(torch.uint8) rejects.
            elements = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
            hasher.update(elements.view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def save_tensors(path: Path, tensors: StateDict, **metadata: str) -> None:
    """Atomically write a safetensors file with a checksum of its tensors and metadata.

    The file is serialized in memory, which takes twice the size of `tensors`. `safetensors.torch.save_file` avoids
    that, but ignores the umask and does not raise OSError.

    Args:
        path: The output file. Missing parent directories are created.
        tensors: Tensors on any device. They may share storage.
        **metadata: Strings for the file's header. The key "checksum" is reserved.
    """
    # safetensors rejects tensors that share storage, so those are copied.
    reference_counts = Counter(map(_get_storage_pointer, tensors.values()))
    host_tensors = {
        name: tensor.detach().to("cpu", copy=reference_counts[_get_storage_pointer(tensor)] > 1).contiguous()
        for name, tensor in tensors.items()
    }
    checksum = hash_json(hash_tensors(host_tensors), metadata)
    write_atomic(path, safetensors.torch.save(host_tensors, {**metadata, "checksum": checksum}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors, on the CPU, and the metadata that `save_tensors` wrote to `path`.

    Raises:
        CorruptFileError: The file is missing, cannot be parsed, or fails its checksum.
    """
    try:
        with _open_safetensors(path) as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise CorruptFileError(f"{path} is missing or corrupt ({error}).") from error
    if metadata.pop("checksum", None) != hash_json(hash_tensors(tensors), metadata):
        raise CorruptFileError(f"{path} is corrupt: its contents do not match the stored checksum.")
    return tensors, metadata


def read_metadata(path: Path) -> dict[str, str]:
    """Return the header metadata of `path` without verifying the checksum, or {} if it is not a safetensors file."""
    try:
        with _open_safetensors(path) as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError) as error:
        reraise_resource_error(error)
        return {}


def _get_storage_pointer(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _open_safetensors(path: Path) -> safetensors.safe_open:
    path.open("rb").close()  # Raises the real errno; safetensors reports every open failure as FileNotFoundError.
    return safetensors.safe_open(path, "pt")
