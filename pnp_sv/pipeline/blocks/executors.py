"""The executors, which solve tasks: this process, or a Dask cluster.

Dask is imported only when a cluster is used, since that takes longer than a small job.
"""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from pnp_sv.base.notes import Note, collected_notes
from pnp_sv.pipeline.blocks.checkpoint import (
    BlockCheckpoint,
    load_result,
    save_result,
    solver_digest,
)
from pnp_sv.pipeline.blocks.fusion import Callback
from pnp_sv.pipeline.blocks.tasks import BlockResult, Task, solve_task
from pnp_sv.solvers import Solver

#: Whatever the caller attaches to a task, to recognise its result.
Label = TypeVar("Label")

# These four are heuristics. A cluster works on so many files at once, keeps so many solvers, and
# has so many tasks for each thread, so that the next is at hand when one ends. While no task ends,
# it is asked at this interval whether it has gained workers.
_CLUSTER_FILES_AT_ONCE = 32
_KEPT_SOLVERS = 4
_TASKS_PER_THREAD = 2
_POLL_SECONDS = 5


class Workers:
    """The local executor. It solves one task at a time in this process, on all its cores."""

    #: How many files of a batch to restore at the same time, to keep this executor busy.
    files_at_once = 1

    def run(
        self,
        solver: Solver,
        tasks: Iterable[tuple[Label, Task]],
        checkpoint: BlockCheckpoint | None = None,
        callback: Callback | None = None,
    ) -> Iterator[tuple[Label, BlockResult]]:
        """Yield each task's result with its label, in any order. The solver must be `portable`.

        Tasks are drawn only as they can be solved, so few blocks are in memory at once. With a
        ``checkpoint``, results stay in its files, and those that it has are not solved again.
        """
        if checkpoint is None:
            yield from self._solve(solver, iter(tasks), callback)
            return

        finished_earlier: list[tuple[Label, Path]] = []

        def unfinished() -> Iterator[tuple[tuple[Label, Path], Task]]:
            for label, task in tasks:
                path = checkpoint.path(task)
                if path.exists():
                    finished_earlier.append((label, path))
                else:
                    yield (label, path), task

        for (label, path), result in self._solve(solver, unfinished(), callback):
            save_result(result, path)
            yield label, load_result(path)
        for label, path in finished_earlier:
            yield label, load_result(path)

    def _solve(
        self, solver: Solver, tasks: Iterator[tuple[Label, Task]], callback: Callback | None
    ) -> Iterator[tuple[Label, BlockResult]]:
        for label, task in tasks:
            yield label, solve_task(solver, task, callback)


class Cluster(Workers):
    """The executor that feeds a ``dask.distributed`` client. Several threads may use it at once.

    Pixels travel through the scheduler, so workers need no access to the files. Only this client
    is ever used, and never the default one, which the process may lack or use for something else.
    A callback cannot reach the workers, and is not called.
    """

    files_at_once = _CLUSTER_FILES_AT_ONCE

    def __init__(self, client: Any) -> None:
        self.client = client
        self._lock = threading.Lock()
        self._solver_futures: dict[str, Any] = {}
        self._active_runs = 0

    def _solve(
        self, solver: Solver, tasks: Iterator[tuple[Label, Task]], callback: Callback | None
    ) -> Iterator[tuple[Label, BlockResult]]:
        solver_future = self._send(solver)
        pending: dict[Any, Label] = {}
        ended: SimpleQueue[Any] = SimpleQueue()
        with self._counted_as_active():
            while True:
                vacancies = max(self._most_pending_tasks() - len(pending), 0)
                for label, task in islice(tasks, vacancies):
                    with self._cluster_errors():
                        future = self.client.submit(
                            _solve_remotely, solver_future, task, pure=False
                        )
                    pending[future] = label
                    future.add_done_callback(ended.put)
                if not pending:
                    return
                try:
                    future = ended.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
                # If the worker that holds the result has died since, this waits for another's.
                with self._cluster_errors():
                    result, notes = future.result()
                for worker_note in notes:
                    worker_note.log()
                yield pending.pop(future), result

    def _most_pending_tasks(self) -> int:
        """Return one run's share of the cluster, which changes as workers and runs come and go."""
        with self._cluster_errors():
            threads = sum(self.client.nthreads().values())
        return max(_TASKS_PER_THREAD * threads // self._active_runs, 1)

    def _send(self, solver: Solver) -> Any:
        """Return a future of the solver, which each worker fetches once.

        It is a task's result, and not scattered data, so Dask can make it again if a worker dies.
        """
        from dask import delayed

        with self._lock:
            key = solver_digest(solver)
            if key not in self._solver_futures:
                if len(self._solver_futures) == _KEPT_SOLVERS:
                    oldest = next(iter(self._solver_futures))
                    del self._solver_futures[oldest]
                with self._cluster_errors():
                    self._solver_futures[key] = self.client.compute(delayed(solver, traverse=False))
            return self._solver_futures[key]

    @contextmanager
    def _counted_as_active(self) -> Iterator[None]:
        with self._lock:
            self._active_runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_runs -= 1

    @contextmanager
    def _cluster_errors(self) -> Iterator[None]:
        """Turn Dask's errors for dead workers and a lost scheduler into ones that give advice."""
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        try:
            yield
        except KilledWorker as error:
            raise MemoryError("workers keep dying on one block; give a smaller --memory") from error
        except Exception as error:
            # A lost scheduler shows as errors of many kinds, depending on when Dask notices it.
            is_closed = isinstance(error, CancelledError | CommClosedError)
            if not is_closed and self.client.status == "running":
                raise
            raise ConnectionError(
                "lost the cluster's scheduler; run the same command again to go on"
            ) from error


@contextmanager
def workers_at(scheduler: str | None) -> Iterator[Workers]:
    """Yield the executor for the cluster at this address or, without one, for this process."""
    if scheduler is None:
        yield Workers()
        return
    from distributed import Client

    # The client warns of what it mends by itself, such as a result that was lost with its worker.
    client_logger = logging.getLogger("distributed.client")
    previous_level = client_logger.level
    client_logger.setLevel(logging.ERROR)
    try:
        with Client(scheduler, set_as_default=False) as client:
            yield Cluster(client)
    finally:
        client_logger.setLevel(previous_level)


def _solve_remotely(solver: Solver, task: Task) -> tuple[BlockResult, list[Note]]:
    """Solve on a worker, whose log the user does not see, and return the notes as well."""
    with collected_notes() as notes:
        return solve_task(solver, task), notes
