"""A common read-only interface to directories, zip archives and tar archives.

Members are read into memory and never extracted, so a member name cannot cause a write outside the store.
"""

import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from cilbench.data.sources.base import MAX_TOTAL_BYTES, check_size
from cilbench.errors import CilbenchError, is_out_of_memory, reraise_resource_error

# zipfile raises RuntimeError for encryption or an unsupported compression; tarfile raises KeyError for a broken link.
ARCHIVE_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)


@dataclass
class Container:
    """The files of a directory or archive, named by their relative POSIX paths."""

    path: Path
    sizes: dict[str, int]  # bytes by member name, in the fastest read order
    open: Callable[[str], IO[bytes] | None]

    def read(self, name: str, max_bytes: int = -1) -> bytes:
        """Return a member's contents, raising CilbenchError if it is unreadable.

        Args:
            name: A key of `sizes`.
            max_bytes: The maximum number of bytes to read, or -1 for all.
        """
        try:
            if (file := self.open(name)) is None:
                raise KeyError("not a file")
            with file:
                return file.read(max_bytes)
        except ARCHIVE_ERRORS as error:
            if is_out_of_memory(error):
                raise
            raise CilbenchError(f"Cannot read {name} in {self.path}: {error}.") from error


@contextmanager
def open_container(path: Path) -> Iterator[Container]:
    """Yield a Container, which is readable until the block exits.

    Args:
        path: A directory, a zip archive, or a tar archive with any compression.
    """
    if path.is_dir():
        yield Container(path, dict(_walk_directory(str(path), "", ())), lambda name: (path / name).open("rb"))
        return
    try:
        # Test for tar first: a tar whose last member is a zip is also a valid zip.
        archive, container = _open_tar(path) if tarfile.is_tarfile(path) else _open_zip(path)
    except ARCHIVE_ERRORS as error:
        reraise_resource_error(error)
        raise CilbenchError(
            f"{path} is not a valid zip or tar archive ({error}).\n"
            "Download it again, or pass a directory, a .csv file or a .parquet file."
        ) from error
    with archive:
        yield container


def _walk_directory(directory: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    """Yield (name, size in bytes) for every file, following symlinks."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # symlink cycle
        return
    with os.scandir(directory) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_dir():
                if entry.name != ".git":
                    yield from _walk_directory(entry.path, f"{prefix}{entry.name}/", (*ancestors, real_path))
            elif entry.is_file():
                yield prefix + entry.name, entry.stat().st_size
            elif not Path(entry).exists():  # a broken symlink, which is reported when it is read
                yield prefix + entry.name, 0


def _open_zip(path: Path) -> tuple[zipfile.ZipFile, Container]:
    try:
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS writes UTF-8 names without the UTF-8 flag
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(path)
    members = {
        _to_posix_path(member.filename): member
        for member in archive.infolist()
        if not member.filename.endswith(("/", "\\"))
    }
    if symlink := next((name for name, member in members.items() if stat.S_ISLNK(member.external_attr >> 16)), None):
        raise CilbenchError(f"{symlink} in {path} is a symlink.\nExtract the archive and pass the directory.")
    sizes = {name: member.file_size for name, member in members.items()}
    return archive, Container(path, sizes, lambda name: archive.open(members[name]))


def _open_tar(path: Path) -> tuple[tarfile.TarFile, Container]:
    archive = tarfile.open(path)  # noqa: SIM115 (the caller closes it)
    members, total_bytes = {}, 0
    for member in archive:  # listing a compressed tar decompresses it, so check the size limits incrementally
        total_bytes += check_size(member.name, member.size)
        if total_bytes > MAX_TOTAL_BYTES:
            raise CilbenchError(f"The contents of {path} exceed the limit of {MAX_TOTAL_BYTES / 1e12:.0f} TB.")
        if member.isfile() or member.issym() or member.islnk():
            members[_to_posix_path(member.name)] = member
    # tarfile does not detect truncation between two members, so check for the end-of-archive block.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("the end-of-archive marker is missing")
    sizes = {name: member.size for name, member in members.items()}
    return archive, Container(path, sizes, lambda name: archive.extractfile(members[name]))


def _to_posix_path(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))
