"""Resumable archive downloads, with mirror fallback and checksum verification."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

lazy import gdown
lazy import requests

from cilbench.data.catalog import ArchiveConfig
from cilbench.errors import CilbenchError
from cilbench.filesystem import get_cache_directory, hash_json
from cilbench.progress import log_message, track_progress

RETRIES = 3
TIMEOUT_SECONDS = 60


class _DownloadError(Exception):
    """The download from one URL failed; another URL may succeed."""


def compute_md5(path: Path) -> str:
    """Return a file's MD5 as a hex string.

    Args:
        path: The file, which is read in chunks.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def get_download_directory(archive: ArchiveConfig) -> Path:
    """Return the directory of an archive's partial and completed downloads.

    Args:
        archive: The catalog entry, identified by its MD5.
    """
    return get_cache_directory() / "downloads" / archive.md5


def download_archive(archive: ArchiveConfig, command: str) -> Path:
    """Download an archive from the first URL that yields the expected MD5, and return its path.

    Args:
        archive: The file name, MD5 and URLs.
        command: The command, without `--from`, that an error message recommends after a manual download.
    """
    manual_download_hint = f"Download {archive.urls[0]} in a browser, then run: {command} --from {archive.file}"
    error_messages = []
    for url in archive.urls:
        log_message(f"Downloading {archive.file} from {url}")
        try:
            return _resume_or_restart_download(url, archive)
        except _DownloadError as error:
            error_messages.append(str(error))
        except OSError as error:  # a local disk error, which would recur with the next URL
            raise CilbenchError(
                f"Cannot write to {get_download_directory(archive)}: {error.strerror}. "
                "Free disk space, or set CILBENCH_HOME to another disk; "
                f"the download resumes.\nOr: {manual_download_hint}"
            ) from error
    raise CilbenchError(f"Could not download {archive.file}: {'; '.join(error_messages)}.\n{manual_download_hint}")


def _resume_or_restart_download(url: str, archive: ArchiveConfig) -> Path:
    # One directory per URL, so that one server's error page is never appended to another's partial file.
    resume_directory = get_download_directory(archive) / hash_json(url)
    had_partial_file = any(resume_directory.glob("*"))
    try:
        return _download_url(url, resume_directory, archive)
    except _DownloadError:
        if not (had_partial_file or any(resume_directory.glob("*"))):
            raise
    # gdown fails if the server ignores the Range header. Restart in another directory and keep the partial
    # file, since the failure may be a temporary quota page.
    restart_directory = resume_directory.with_suffix(".fresh")
    shutil.rmtree(restart_directory, ignore_errors=True)
    return _download_url(url, restart_directory, archive)


def _download_url(url: str, directory: Path, archive: ArchiveConfig) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / archive.file
    try:
        with ExitStack() as exit_stack:
            gdown.download(
                url, str(path), quiet=True, progress=_make_progress_callback(archive.file, exit_stack),
                resume=True, retries=RETRIES, timeout=TIMEOUT_SECONDS, use_cookies=False,
            )  # fmt: skip
    except requests.HTTPError as error:
        raise _DownloadError(f"the server returned {str(error).partition(' for url')[0]}") from error
    except gdown.exceptions.FileURLRetrievalError as error:
        raise _DownloadError("Google Drive denied access (download quota or file permissions)") from error
    except (gdown.exceptions.DownloadError, requests.RequestException) as error:
        raise _DownloadError("the connection failed or was interrupted") from error
    if (actual_md5 := compute_md5(path)) == archive.md5:
        return path
    with path.open("rb") as file:
        is_html = file.read(512).lstrip().startswith(b"<")
    path.unlink()  # otherwise gdown would treat the file as a completed download
    if is_html:
        raise _DownloadError("the server returned an HTML page, probably a quota or login page")
    raise _DownloadError(
        f"expected MD5 {archive.md5}, got {actual_md5}; the file was corrupted in transit or replaced on the server"
    )


def _make_progress_callback(label: str, exit_stack: ExitStack) -> Callable[[int, int | None], None]:
    """Create gdown's callback. Tracking starts at the first call, when the total size is known."""
    advance: Callable[[float], None] | None = None
    previous_bytes = 0

    def report_progress(downloaded_bytes: int, total_bytes: int | None) -> None:
        nonlocal advance, previous_bytes
        if advance is None:
            remaining_bytes = (total_bytes or downloaded_bytes) - downloaded_bytes
            advance = exit_stack.enter_context(track_progress(label, remaining_bytes / 1e6, "MB"))
        else:
            advance((downloaded_bytes - previous_bytes) / 1e6)
        previous_bytes = downloaded_bytes

    return report_progress
