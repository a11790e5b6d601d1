"""Allocator settings, heap trimming and out-of-memory retries. This module does not import torch."""

import gc
import os
import platform
import sys
from collections.abc import Callable
from functools import cache
lazy import ctypes
lazy import resource

from cilbench.errors import is_out_of_memory

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt parameters, from malloc.h
LOW_MEMORY_LIMIT_BYTES = 8 << 30


def configure_cli_memory() -> None:
    """Configure the garbage collector and Arrow's allocator. Call before importing torch or pyarrow."""
    # Importing torch creates about a million long-lived objects. Traversing them in collections, during the import
    # and at exit, would take a third of a run on cached features.
    gc.set_threshold(1_000_000)
    # Arrow's default pool reserves 1 GB on first use, which counts against RLIMIT_DATA and RLIMIT_AS.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def skip_final_collection() -> None:
    """Exclude all live objects from the garbage collection at interpreter exit."""
    if "triton" not in sys.modules:  # Training imports triton, which would report its frozen objects as leaks.
        gc.freeze()


def configure_malloc() -> None:
    """Keep freed activations in glibc's heap, so that the next batch reuses them without page faults.

    The thresholds stay low if RLIMIT_DATA or RLIMIT_AS is below `LOW_MEMORY_LIMIT_BYTES`. A heap that has grown to
    the limit leaves no memory for oneDNN's JIT code or a thread's stack, so a retry with a smaller batch would fail.
    """
    if libc := _load_glibc():
        soft_limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
        has_low_limit = any(limit < LOW_MEMORY_LIMIT_BYTES for limit in soft_limits)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << (20 if has_low_limit else 30))
        libc.mallopt(M_MMAP_THRESHOLD, 1 << (18 if has_low_limit else 28))


def trim_heap() -> None:
    """Return free heap pages to the kernel. Call before allocating tensors too large to reuse the free chunks."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


def retry_on_out_of_memory[Output](operation: Callable[[], Output], reduce_batch_size: Callable[[], bool]) -> Output:
    """Return `operation()`, retrying with a smaller batch after each out-of-memory error.

    Args:
        operation: The computation. It must be safe to call again after a failure.
        reduce_batch_size: Lowers the batch size that `operation` uses. If it returns False, the size was already
            minimal and the error is re-raised.
    """
    while True:
        try:
            return operation()
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) and reduce_batch_size()):
                raise


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
