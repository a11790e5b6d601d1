"""Rate limiting of checkpoint saves."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

MIN_INTERVAL_SECONDS = 5
INTERVAL_TO_SAVE_RATIO = 100  # Epochs and stages have separate timers, so saving takes at most 2% of a run.


class CheckpointTimer:
    """Schedules the next checkpoint after an interval proportional to the duration of the previous save."""

    def __init__(self) -> None:
        self._next_save_time = time.monotonic() + MIN_INTERVAL_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    @contextmanager
    def measure_save(self) -> Iterator[None]:
        """Time the save in the `with` block, and schedule the next one."""
        start_time = time.monotonic()
        yield
        end_time = time.monotonic()
        self._next_save_time = end_time + max(MIN_INTERVAL_SECONDS, INTERVAL_TO_SAVE_RATIO * (end_time - start_time))
