"""Messages and progress on stderr: a live progress bar on a terminal, periodic log lines elsewhere."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
lazy from rich.progress import BarColumn, Progress, Task, TextColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

FIRST_LOG_DELAY_SECONDS = 5
LOG_INTERVAL_SECONDS = 60
RATE_WINDOW_SECONDS = 120  # older samples are dropped, so the rate recovers after a slow start or a suspension

_prefix = ""


def set_log_prefix(prefix: str) -> None:
    """Prefix this process's messages and disable its progress bars, which would overwrite those of other workers.

    Args:
        prefix: The text that identifies the worker. An empty string restores the default.
    """
    global _prefix
    _prefix = prefix


def sanitize_text(text: str) -> str:
    """Replace control characters other than newline with spaces, and escape lone surrogates.

    Args:
        text: Text for a terminal. File and class names in it may contain escape sequences.
    """
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text.encode(errors="backslashreplace").decode())


def log_message(message: str, style: str | None = None) -> None:
    """Print a sanitized message to stderr.

    Args:
        message: Plain text; Rich markup is not interpreted.
        style: A Rich style, such as "yellow".
    """
    console.print(_prefix + sanitize_text(message), style=style)


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 image" or "1,200 images".

    Args:
        count: The number of items.
        noun: A singular noun whose plural adds "s".
    """
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_duration(seconds: float) -> str:
    """Format a duration in seconds below 90 s, in minutes below 90 min, and otherwise in hours.

    Args:
        seconds: The duration.
    """
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def track_progress(label: str, total: float, unit: str = "images") -> Iterator[Callable[[float], None]]:
    """Report a job's throughput and remaining time. Yields `advance(amount)`, which adds completed units.

    Args:
        label: The name of the job.
        total: The number of units in the job, or 0 if it is unknown.
        unit: The plural name of the unit.
    """
    is_live = (console.is_terminal or console.is_jupyter) and not _prefix
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[status]}"),
        console=console,
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=RATE_WINDOW_SECONDS,
    )
    task_id = progress.add_task(label, total=total or None, status=f"0 {unit}")
    progress.advance(task_id, 0)  # Rich needs two samples for a rate; this one marks the start
    [task] = progress.tasks
    next_log_time = progress.get_time() + FIRST_LOG_DELAY_SECONDS

    def advance(amount: float) -> None:
        nonlocal next_log_time
        progress.advance(task_id, amount)
        if is_live:
            progress.update(task_id, status=_format_status(task, unit))
        elif (now := progress.get_time()) >= next_log_time:
            next_log_time = now + LOG_INTERVAL_SECONDS
            log_message(f"{label}: {_format_status(task, unit)}")

    with progress if is_live else nullcontext():
        yield advance


def _format_status(task: Task, unit: str) -> str:
    if not task.total:
        return f"{task.completed:,.0f} {unit}"
    counts = f"{task.completed:,.0f}/{task.total:,.0f}"
    if not (rate := task.speed):
        return f"{counts} {unit}"
    return f"{counts}, {rate:,.1f} {unit}/s, {format_duration(task.time_remaining or 0)} left"
