"""Thread pools for Pillow and Arrow, which release the GIL while decoding."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def get_cpu_count() -> int:
    """Return the number of CPUs in this process's affinity mask, which a cluster scheduler may restrict."""
    return os.process_cpu_count() or 1


def prefetch_map[In, Out](function: Callable[[In], Out], items: Iterable[In], worker_count: int) -> Iterator[Out]:
    """Yield `function(item)` for each item, in order, computed on a thread pool.

    Args:
        function: Called on the worker threads.
        items: Consumed lazily, at most `worker_count` items ahead of the last result yielded.
        worker_count: The number of threads.
    """
    with ThreadPoolExecutor(worker_count) as executor:
        yield from executor.map(function, items, buffersize=worker_count)
