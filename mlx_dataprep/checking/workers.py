"""Worker processes.

Each is a fresh interpreter that talks through pipes. Unlike multiprocessing's spawn, that never runs the caller's
script again, and a worker ends by itself when its parent is killed.
"""

import gc
import importlib
import operator
import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from mlx_dataprep.errors import DataprepError

Job = TypeVar("Job")
Result = TypeVar("Result")
MOST_BY_DEFAULT, MOST = 8, 256
# The engines' own thread pools would only compete with the other workers.
_ONE_THREAD = {
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
}
# The package is loaded from the parent's own folder, since another copy may come first on a fresh interpreter's path.
_START = """
import importlib.machinery, importlib.util, sys
spec = importlib.machinery.PathFinder.find_spec("mlx_dataprep", sys.argv[1:2])
sys.path.append(sys.argv[1])
sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from mlx_dataprep.checking.workers import serve
serve(sys.argv[2:])
"""


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers() -> int:
    return min(_cores(), MOST_BY_DEFAULT)


class _Worker:
    def __init__(self, modules: tuple[str, ...]) -> None:
        command = [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2]), *modules]
        pipe = subprocess.PIPE
        # In a group of its own, a worker leaves Ctrl-C to the parent.
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | _ONE_THREAD, process_group=0)
        self._task: object = None

    def run(self, task: Callable[[Any], Any], job: Any) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests and replies
        try:
            pickle.dump((None if task is self._task else task, job), requests)
            requests.flush()
            self._task = task
            failed, value = pickle.load(replies)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.process.kill()
            status = self.process.wait()
            raise DataprepError(
                f"A worker process died (status {status}), perhaps for lack of memory. Try again with --workers 1."
            ) from None
        if failed:
            raise value
        return value


class Pool:
    """Runs a task on many jobs, in worker processes. With fewer than two workers, it runs them in this process."""

    def __init__(self, workers: int) -> None:
        self.size = 0
        self.grow(workers)
        self._workers: list[_Worker] = []
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(2 * MOST)
        # Warming up leaves one core to this process, since the workers will be waiting for it.
        self._spare_cores = threading.Semaphore(max(_cores() - 1, 1))
        self._has_work = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. Until the pool grows again, tasks run in this process."""
        self.size = 0
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._workers:
            with suppress(OSError):
                worker.process.__exit__(None, None, None)
        self._workers, self._idle, self._threads = [], queue.SimpleQueue(), ThreadPoolExecutor(2 * MOST)

    def grow(self, workers: int) -> None:
        """Use at least this many workers from now on."""
        self.size = max(self.size, workers if workers > 1 else 0)

    def start(self, *modules: str, warm_up: Callable[[], object] | None = None) -> None:
        """Start the workers now. Each imports `modules` and calls `warm_up` while the caller does something else."""
        while len(self._workers) < self.size:
            self._workers.append(worker := _Worker(modules))
            if warm_up:
                self._threads.submit(self._warm_up, worker, warm_up)
            else:
                self._idle.put(worker)

    def map(self, task: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Results in the jobs' order, with few held at a time. A worker keeps its copy of `task` between jobs."""
        if not self.size:
            yield from map(task, jobs)
            return
        self._has_work = True
        self._spare_cores.release(MOST)
        pending: deque[Future[Result]] = deque()
        try:
            for job in jobs:
                self.start()
                pending.append(self._threads.submit(self._run, task, job))
                if len(pending) > 3 * self.size:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def _warm_up(self, worker: _Worker, warm_up: Callable[[], object]) -> None:
        with self._spare_cores:
            if self._has_work:
                self._idle.put(worker)
            else:
                self._run_on(worker, operator.call, warm_up)

    def _run(self, task: Callable[[Job], Result], job: Job) -> Result:
        return self._run_on(self._idle.get(), task, job)

    def _run_on(self, worker: _Worker, task: Callable[[Any], Result], job: object) -> Result:
        try:
            return worker.run(task, job)
        finally:
            self._idle.put(worker)


def serve(modules: list[str]) -> None:
    """A worker's main loop: import `modules`, then answer each job until the pipe closes."""
    # Nothing that a library prints may get into the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    gc.set_threshold(200_000)  # rows make many objects and no cycles
    for name in modules:
        with suppress(ImportError):  # this is only a head start, and the fast path is optional
            importlib.import_module(name)
    task: Any = None
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            sent, job = pickle.load(sys.stdin.buffer)
            task = task if sent is None else sent
            reply: tuple[bool, Any]
            try:
                reply = False, task(job)
            except (DataprepError, MemoryError) as error:
                reply = True, error
            except Exception:
                reply = True, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
    os._exit(0)
