"""The cache directory, content hashes, atomic writes and inter-process locks."""

import hashlib
import json
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path
lazy from filelock import BaseFileLock, FileLock, Timeout

from cilbench.errors import CilbenchError
from cilbench.progress import log_message

# For each temporary file outside the cache directory, contains a file of the same name that stores its directory.
PARTIAL_RECORD_DIRECTORY = "partial"
# Aliases of open file descriptors. After `>> log.txt`, they resolve to a regular file that must not be replaced.
_DESCRIPTOR_PATTERNS = ("/dev/stdout", "/dev/stderr", "/dev/fd/*", "/proc/*/fd/*")


def get_cache_directory() -> Path:
    """Return the root of datasets, weights, features and checkpoints: `$CILBENCH_HOME`, or the platform's default."""
    return Path(os.environ.get("CILBENCH_HOME") or user_cache_path("cilbench")).expanduser()


def hash_json(*parts: object) -> str:
    """Return a 16-digit hex digest that is stable across processes and releases.

    Args:
        *parts: JSON-serializable values. Their order matters; the order of dict keys does not.
    """
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def hash_file(path: Path) -> str | None:
    """Return a 16-digit hex digest of a file's contents.

    Args:
        path: The file to hash. If it does not exist, the result is None.
    """
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None


def is_stream(path: Path) -> bool:
    """Return whether `path` is a FIFO, a character device or a file descriptor, which cannot be read back or replaced.

    Args:
        path: An output path, which need not exist. Symlinks are followed.
    """
    return path.is_fifo() or path.is_char_device() or any(map(path.absolute().match, _DESCRIPTOR_PATTERNS))


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary binary file, which atomically replaces `path` if the block succeeds.

    A symlink is followed, and a replaced file's mode and ownership are preserved. A stream is written directly.

    Args:
        path: The destination. Missing parent directories are created.
    """
    if is_stream(path):
        with path.open("ab") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    record_path = get_cache_directory() / PARTIAL_RECORD_DIRECTORY / temporary_path.name
    is_external = not path.is_relative_to(get_cache_directory().resolve())
    try:
        if is_external:  # Record its directory, so that `clean` finds the file if this process is killed.
            with suppress(OSError):  # A read-only or full cache directory must not prevent the write.
                record_path.parent.mkdir(parents=True, exist_ok=True)
                record_path.write_bytes(os.fsencode(path.parent))
        with temporary_path.open("wb") as file:
            _copy_permissions(path, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # ENOSPC from write() has no filename
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
        if is_external:
            with suppress(OSError):
                record_path.unlink()


def _copy_permissions(source_path: Path, descriptor: int) -> None:
    """Copy the group, owner and mode of `source_path`, if it exists, as far as the file system permits."""
    try:
        source_stat = source_path.stat()
    except FileNotFoundError:
        return
    if sys.platform != "win32":
        with suppress(OSError):  # Any member can set the group, but only root can set the owner.
            os.fchown(descriptor, -1, source_stat.st_gid)
            os.fchown(descriptor, source_stat.st_uid, -1)
    if os.fstat(descriptor).st_mode != source_stat.st_mode:  # File systems with a fixed mode reject chmod.
        os.fchmod(descriptor, stat.S_IMODE(source_stat.st_mode))


def write_atomic(path: Path, content: bytes | str) -> None:
    """Create or replace a file atomically.

    Args:
        path: The destination. Missing parent directories are created.
        content: The file's contents. A string is encoded as UTF-8.
    """
    with open_atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def require_writable(directory: Path, option: str) -> None:
    """Create an output directory and check that it is writable, so that a long job fails before it starts.

    Args:
        directory: The output directory.
        option: The command-line option that sets it, for the error message.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise CilbenchError(f"Cannot write to {directory}.\nChoose another path with {option}.")


def check_output_file(path: Path) -> None:
    """Raise CilbenchError unless the file that `--output` names can be written.

    `open_atomic` renames, which ignores the mode of the destination, so read-only files are rejected here.

    Args:
        path: The output file. Missing parent directories are created.
    """
    if is_stream(path):
        return
    if path.exists() and not path.is_file():
        raise CilbenchError(f"{path} is not a regular file.\nChoose another path with --output.")
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):  # access() is True for root
        raise CilbenchError(f"{path} is read-only.\nChoose another path with --output.")
    require_writable(path.resolve().parent, "--output")


@contextmanager
def acquire_lock(*key: str, description: str) -> Iterator[None]:
    """Hold an exclusive inter-process lock, blocking until it is available.

    The lock only avoids duplicate work. It can fail silently on network file systems, so correctness
    must rely on `open_atomic` instead.

    Args:
        *key: The strings that identify the lock.
        description: Completes the message "Waiting for another process that is ...".
    """
    lock = _create_lock(key)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log_message(f"Waiting for another process that is {description}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def is_locked(*key: str) -> bool:
    """Return whether a call to `acquire_lock` currently holds a lock.

    Args:
        *key: The strings that identify the lock.
    """
    try:
        with _create_lock(key).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _create_lock(key: tuple[str, ...]) -> BaseFileLock:
    return FileLock(get_cache_directory() / "locks" / f"{hash_json(key)}.lock")
