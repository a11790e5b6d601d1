"""User-facing errors, and the classification and formatting of exceptions."""

import errno
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

# CUDA has a dedicated exception type. MPS, the CPU allocator and oneDNN raise a plain RuntimeError,
# and oneDNN's message does not mention memory.
_OUT_OF_MEMORY_PATTERN = (
    r"(?i)out of memory|can(no|')t allocate memory|bad_alloc|could not (create|execute) a primitive$"
)
_RESOURCE_ERRNOS = errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.ESTALE


class CilbenchError(Exception):
    """An error that the user can fix. The message states the cause and the fix; the CLI prints no traceback."""


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an exception reports a failed allocation, on the host or on a device.

    Args:
        error: Any exception. torch's types are matched by name, to avoid importing torch.
    """
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and re.search(_OUT_OF_MEMORY_PATTERN, str(error)) is not None


def reraise_resource_error(error: Exception) -> None:
    """Re-raise a memory, permission, file descriptor, disk space or stale handle error; otherwise return.

    Call this before treating a file as corrupt, and possibly deleting it: these errors are unrelated to its contents.

    Args:
        error: The exception raised while reading the file.
    """
    if is_out_of_memory(error) or (isinstance(error, OSError) and error.errno in _RESOURCE_ERRNOS):
        raise error


def format_error(error: Exception) -> str | None:
    """Return the message for an error that the user can fix, or None if it is a bug that needs a traceback.

    Args:
        error: The exception that ended a command or a run.
    """
    if is_out_of_memory(error):
        return "The device ran out of memory.\nFree memory, or use a smaller backbone or batch_size."
    if not (isinstance(error, OSError) and error.strerror):
        return str(error) if isinstance(error, CilbenchError | OSError) else None
    message = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message += "\nFree disk space, or set CILBENCH_HOME to another disk, and run again; completed work is saved."
    return message


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str], hint: str = "") -> CilbenchError:
    """Create the error for an unknown name, with the closest valid name as a suggestion.

    Args:
        kind: What the name identifies, such as "method" or "dataset".
        name: The unknown name.
        valid_names: The names that are accepted.
        hint: The second line of the message. By default, it lists `valid_names`.
    """
    names = list(valid_names)
    matches = get_close_matches(name.lower(), names, n=1)
    suggestion = f" Did you mean '{matches[0]}'?" if matches else ""
    hint = hint or (f"Choose from: {', '.join(names)}." if names else "There are none.")
    return CilbenchError(f"Unknown {kind} '{name}'.{suggestion}\n{hint}")


def validate_model[Model: BaseModel](model: type[Model], values: Any, kind: str) -> Model:
    """Validate user input with pydantic, raising CilbenchError for the first invalid field.

    Args:
        model: The pydantic model class.
        values: The input to validate.
        kind: The term for a field in the message, such as "setting", "option" or "key".
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        details = error.errors()
    # A misspelled key is reported as both extra and missing. The extra key is the root cause.
    detail = next((detail for detail in details if detail["type"] == "extra_forbidden"), details[0])
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] == "extra_forbidden":
        raise make_unknown_name_error(kind, key, (field.alias or name for name, field in model.model_fields.items()))
    if detail["type"] == "missing":
        raise CilbenchError(f"The {kind} '{key}' is missing.")
    message = detail["msg"].removeprefix("Value error, ")
    raise CilbenchError(f"Bad {kind} {key}={detail['input']!r}: {message}." if key else f"Bad {kind}: {message}.")


def check_format_version(path: Path, content: bytes | str, supported_version: int) -> None:
    """Raise CilbenchError if JSON that failed validation has a newer format; return if it is merely corrupt.

    Args:
        path: The file to name in the message.
        content: The JSON document, whose "format" key is its version.
        supported_version: The newest format that this release can read.
    """
    with suppress(ValueError, KeyError, TypeError):
        if json.loads(content)["format"] > supported_version:
            raise CilbenchError(f"{path} was written by a newer cilbench; upgrade to read it.")


def format_truncated_list(names: Iterable[str], limit: int = 5) -> str:
    """Join names for a message, as in "a, b and 3 more".

    Args:
        names: The items to list.
        limit: The maximum number of items to show.
    """
    items = list(names)
    return ", ".join(items[:limit]) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")
