"""Who solves the tasks: this process, or a Dask cluster."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from pnp_sv.base.notes import Note, collected_notes
from pnp_sv.pipeline.blocks.tasks import Done, Task, name_of, solve_task
from pnp_sv.solvers import Solver
from pnp_sv.solvers.results import Progress

logger = logging.getLogger("pnp_sv")

Tag = TypeVar("Tag")
Callback = Callable[[Progress], object]

_MOST_FILES_AT_ONCE, _KEPT_SOLVERS = 32, 4
# While no task ends, the cluster is asked this often whether it has grown, in seconds.
_PATIENCE = 5


class Workers:
    """Solves one task at a time in this process, on all its cores."""

    #: How many files are worth having in hand together.
    files_at_once = 1

    def run(
        self,
        solver: Solver,
        tasks: Iterable[tuple[Tag, Task]],
        *,
        colours: int,
        folder: Path | None = None,
        callback: Callback | None = None,
    ) -> Iterator[tuple[Tag, Done]]:
        """Each task's result, in any order.

        With a ``folder``, results stay there, and those that it has are not solved again.
        """
        solver = solver.portable(colours)
        key = name_of(solver) if folder else ""
        kept: list[tuple[Tag, Path]] = []

        def unsolved() -> Iterator[tuple[tuple[Tag, Path | None], Task]]:
            for tag, task in tasks:
                file = folder and task.file(folder, key)
                if file and file.exists():
                    kept.append((tag, file))
                else:
                    yield (tag, file), task

        for (tag, file), done in self._solve(solver, unsolved(), callback):
            if file:
                done.save(file)
            yield tag, Done.load(file) if file else done
        for tag, file in kept:
            yield tag, Done.load(file)

    def _solve(
        self, solver: Solver, tasks: Iterator[tuple[Tag, Task]], callback: Callback | None
    ) -> Iterator[tuple[Tag, Done]]:
        for tag, task in tasks:
            yield tag, solve_task(solver, task, callback)


class Cluster(Workers):
    """Feeds a ``dask.distributed`` client a few tasks for each thread of its workers.

    Pixels travel through the scheduler, so workers need no access to the files. Only this client
    is ever used, and never the default one, which the process may lack or use for something else.
    """

    def __init__(self, client: Any) -> None:
        self.client, self.files_at_once = client, _MOST_FILES_AT_ONCE
        self._solvers: dict[str, Any] = {}
        self._lock, self._running = threading.Lock(), 0

    def _solve(
        self, solver: Solver, tasks: Iterator[tuple[Tag, Task]], callback: Callback | None
    ) -> Iterator[tuple[Tag, Done]]:
        from distributed import KilledWorker

        with self._connection():
            shared = self._shared(solver)
        pending: dict[Any, Tag] = {}
        ended: SimpleQueue[Any] = SimpleQueue()
        self._count(1)
        try:
            while True:
                # Asked each time, since workers come and go.
                with self._connection():
                    room = 2 * sum(self.client.nthreads().values()) // self._running
                while len(pending) < max(room, 1) and (item := next(tasks, None)):
                    with self._connection():
                        future = self.client.submit(_solve_far_away, shared, item[1], pure=False)
                    pending[future] = item[0]
                    future.add_done_callback(ended.put)
                if not pending:
                    return
                try:
                    future = ended.get(timeout=_PATIENCE)
                except Empty:
                    continue
                # If the worker that holds the result has died since, this waits for another's.
                with self._connection():
                    done, notes = future.result()
                for held in notes:
                    held.log()
                yield pending.pop(future), done
        except KilledWorker as error:
            raise MemoryError("workers keep dying on one block; give a smaller --memory") from error
        finally:
            self._count(-1)

    @contextmanager
    def _connection(self) -> Iterator[None]:
        """Dask tells of a lost scheduler by errors of many kinds, depending on when it notices."""
        from distributed.comm import CommClosedError

        try:
            yield
        except Exception as error:
            closed = isinstance(error, CancelledError | CommClosedError)
            if not closed and self.client.status == "running":
                raise
            raise ConnectionError(
                "lost the cluster's scheduler; run the same command again to go on"
            ) from error

    def _count(self, change: int) -> None:
        with self._lock:
            self._running += change

    def _shared(self, solver: Solver) -> Any:
        """The solver as a task's result, which each worker fetches once and which outlives any."""
        from dask import delayed

        with self._lock:
            if (key := name_of(solver)) not in self._solvers:
                self._solvers = dict(list(self._solvers.items())[1 - _KEPT_SOLVERS :])
                self._solvers[key] = self.client.compute(delayed(solver, traverse=False))
            return self._solvers[key]


def _solve_far_away(solver: Solver, task: Task) -> tuple[Done, list[Note]]:
    with collected_notes() as notes:
        return solve_task(solver, task), notes


@contextmanager
def workers_at(scheduler: str | None) -> Iterator[Workers]:
    """The cluster at that address or, without one, this process."""
    if scheduler is None:
        yield Workers()
        return
    from distributed import Client

    # The client warns of what it mends by itself, such as a result that was lost with its worker.
    own = logging.getLogger("distributed.client")
    with ExitStack() as held:
        held.callback(own.setLevel, own.level)
        own.setLevel(logging.ERROR)
        yield Cluster(held.enter_context(Client(scheduler, set_as_default=False)))
