"""Execution of a sweep on local worker processes, each of which receives the next run when it is idle."""

import faulthandler
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from threading import Thread
from types import ModuleType

from cilbench.experiment.executor import RunExecutor
from cilbench.experiment.plan import RunPlan, SerializedRun
from cilbench.experiment.sweep.job import ExecutorConfig, try_run
from cilbench.progress import set_log_prefix


def run_on_workers(run_plans: Sequence[RunPlan], executor_configs: Sequence[ExecutorConfig]) -> list[str | None]:
    """Execute runs in parallel, and return the error message of each, or None on success.

    Args:
        run_plans: The runs, which start in this order.
        executor_configs: One per worker process.
    """
    # The thread count affects floating-point rounding, so every worker keeps the default and the cores are
    # oversubscribed. OpenMP reads this variable when a worker imports torch; "passive" prevents busy-waiting.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    workers = [_Worker(config, f"[{index}] ") for index, config in enumerate(executor_configs, 1)]
    idle_workers, pending_runs = deque(workers), deque(enumerate(run_plans))
    active_runs: dict[Future[str | None], tuple[int, _Worker]] = {}
    error_messages: list[str | None] = [None] * len(run_plans)
    try:
        while pending_runs or active_runs:
            while pending_runs and idle_workers:
                (run_index, run_plan), worker = pending_runs.popleft(), idle_workers.popleft()
                active_runs[worker.submit_run(run_plan.serialize())] = run_index, worker
            for future in wait(active_runs, return_when=FIRST_COMPLETED).done:
                run_index, worker = active_runs.pop(future)
                error_messages[run_index] = _get_error_message(future)
                idle_workers.append(worker)
    finally:
        for worker in workers:
            worker.pool.kill_workers()
    return error_messages


class _Worker:
    """A pool with a single process, so that a crash fails one run and the process stays on one device."""

    def __init__(self, config: ExecutorConfig, log_prefix: str) -> None:
        self.config, self.log_prefix = config, log_prefix
        self.pool = self._create_pool()

    def submit_run(self, serialized_run: SerializedRun) -> Future[str | None]:
        """Start `serialized_run`, in a new process if the previous one has crashed."""
        # A spawned process imports the parent's `__main__`, which would rerun a user's script that has no main guard.
        main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            return self.pool.submit(_execute_run, serialized_run, self.config)
        except BrokenProcessPool:
            self.pool = self._create_pool()
            return self.pool.submit(_execute_run, serialized_run, self.config)
        finally:
            sys.modules["__main__"] = main_module

    def _create_pool(self) -> ProcessPoolExecutor:
        # Neither CUDA nor OpenMP is fork-safe.
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialize_worker, (self.log_prefix,))


def _get_error_message(future: Future[str | None]) -> str | None:
    error = future.exception()
    if isinstance(error, BrokenProcessPool):
        return "The worker process terminated abruptly: it crashed, or was killed because the host was out of memory."
    return future.result() if error is None else f"{type(error).__name__}: {error}"


def _initialize_worker(log_prefix: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent also receives Ctrl-C, and kills the workers.
    faulthandler.enable()  # The pool does not report which signal terminated a worker.
    sys.stdout = sys.stderr  # stdout is reserved for the parent's report.
    set_log_prefix(log_prefix)
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent process does, because a parent that receives SIGKILL cannot stop its workers."""
    parent_process = multiprocessing.parent_process()
    assert parent_process is not None
    parent_process.join()
    os._exit(1)


@cache
def _get_executor(config: ExecutorConfig) -> RunExecutor:
    """Cached, so that the runs of a worker share the loaded backbones."""
    return config.create_executor()


def _execute_run(serialized_run: SerializedRun, config: ExecutorConfig) -> str | None:
    return try_run(serialized_run, _get_executor(config), log_estimate=True)
