"""Worker processes that take long to start, and that may crash or hang."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = dict[str, Any]
"""With `lost`, the worker cannot go on. With `crashed` too, the job is to blame."""


def _serve(function: str, pipe: Connection) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    work = pkgutil.resolve_name(function)
    pipe.send({})
    while True:
        pipe.send(work(pipe.recv()))


class _Worker:
    def __init__(self, function: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, theirs))
        self.process.start()
        theirs.close()
        self.ready, self.since = False, 0.0
        self.job: Any = None

    def answer(self, patience: float) -> Result | None:
        """Return what the worker has sent, or why it never will, or None if it still may."""
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                result: Result = self.pipe.recv()
                return result
        if (code := self.process.exitcode) is not None:
            return {"lost": f"the worker ended with {code}", "crashed": code != -signal.SIGKILL}
        if self.job is not None and time.monotonic() > self.since + patience:
            return {"lost": f"no answer in {patience:.0f} s"}
        return None


class Pool:
    """Processes that each import one function, named as `module:name`, and call it with jobs."""

    def __init__(self, function: str, size: int) -> None:
        self._function = function
        self._workers = [_Worker(function) for _ in range(size)]

    def _end(self, workers: Sequence[_Worker]) -> None:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join(10)
            self._workers.remove(worker)

    def resize(self, size: int) -> None:
        """End the busy workers, and then the newest, or start more."""
        self._end([worker for worker in self._workers if worker.job is not None])
        self._end(self._workers[size:])
        self._workers += [_Worker(self._function) for _ in range(size - len(self._workers))]

    def run(
        self,
        jobs: Iterable[Job],
        admits: Callable[[list[Job]], bool],
        deadline: float,
        patience: float,
    ) -> Iterator[tuple[Job, Result]]:
        """Yield each job's result, until `time.monotonic()` reaches the deadline.

        The oldest idle worker takes the first job that `admits` allows beside those that run.
        A worker that is lost, or silent for `patience` seconds, is replaced.
        """
        waiting, running = list(jobs), list[Job]()
        while (waiting or running) and time.monotonic() < deadline:
            for worker in self._workers:
                fitting = (job for job in waiting if not running or admits([*running, job]))
                if worker.ready and worker.job is None and (job := next(fitting, None)):
                    waiting.remove(job)
                    running.append(job)
                    worker.job, worker.since = job, time.monotonic()
                    with contextlib.suppress(OSError):  # `answer` reports a dead worker.
                        worker.pipe.send(job)
            wait([worker.pipe for worker in self._workers], 0.5)
            for worker in [*self._workers]:
                if (result := worker.answer(patience)) is None:
                    continue
                if "lost" in result:
                    if not worker.ready:
                        raise SystemExit(f"a worker could not start: {result['lost']}")
                    self._end([worker])
                    self._workers.append(_Worker(self._function))
                job, worker.job, worker.ready = worker.job, None, True
                if job is not None:
                    running.remove(job)
                    yield job, result
