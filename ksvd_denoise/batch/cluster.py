"""Running a job on a Dask cluster whose workers share this machine's file system.

Workers write into hidden staging directories, and only this process moves a result to its
destination. So no file appears or is replaced after the command has ended.
"""

import asyncio
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version

from distributed import Client, KilledWorker, as_completed

from ksvd_denoise.batch.local import run_task
from ksvd_denoise.batch.staging import commit_result, stage_tasks
from ksvd_denoise.errors import InputError, wrap_unexpected_errors
from ksvd_denoise.parallel import limit_threads
from ksvd_denoise.pipeline.job import Job
from ksvd_denoise.pipeline.task import FileTask, Record
from ksvd_denoise.progress import Progress

_PACKAGE = "ksvd-denoise"

# Takes a pickled task. Returns its record, or the worker's version if that is another.
type _RemoteFunction = Callable[[bytes], Record | str]


def run_on_cluster(
    job: Job, tasks: Sequence[FileTask], progress: Progress, *, address: str, threads_per_file: int
) -> Generator[Record]:
    """Yield the record of each task as it ends. Dask reruns the tasks of a worker that dies."""
    with (
        wrap_unexpected_errors(address),
        _connect_client(address) as client,
        stage_tasks(tasks) as staged,
    ):
        originals = {str(copy.destination): task for copy, task in zip(staged, tasks, strict=True)}
        function = _add_version_check(partial(_run_on_worker, job=job, n_threads=threads_per_file))
        for n_finished, record in enumerate(_submit_tasks(client, function, staged), start=1):
            progress(n_finished / len(tasks))
            yield commit_result(record, originals[record["output"]])


@contextmanager
def _connect_client(address: str) -> Iterator[Client]:
    """Yield a client, and report any error after a lost connection as that loss."""
    with Client(address, set_as_default=False) as client:
        try:
            yield client
        except (Exception, asyncio.CancelledError) as error:
            if client.status == "running":
                raise
            raise InputError(
                "lost the connection to the scheduler; pass --skip-existing to resume"
            ) from error


def _submit_tasks(
    client: Client, function: _RemoteFunction, tasks: Sequence[FileTask]
) -> Iterator[Record]:
    """Yield the record of each task as a worker finishes it."""
    futures = client.map(function, [pickle.dumps(task) for task in tasks], pure=False)
    tasks_by_future, killed_tasks = dict(zip(futures, tasks, strict=True)), []
    for future in as_completed(futures, loop=client.loop):
        try:
            result = future.result()
        except KilledWorker:
            killed_tasks.append(tasks_by_future[future])
            continue
        future.release()  # Otherwise Dask would rerun finished tasks of a dead worker.
        if isinstance(result, str):
            raise InputError(f"a worker has {_PACKAGE} {result}, expected {version(_PACKAGE)}")
        yield result
    # Dask fails all tasks that were assigned to a dead worker, so retry each of them alone.
    for task in killed_tasks:
        if len(tasks) > 1:
            yield from _submit_tasks(client, function, [task])
        else:
            yield task.create_record(
                "failed", error=f"{task.source}: every worker that ran it died"
            )


def _add_version_check(function: Callable[[FileTask], Record]) -> _RemoteFunction:
    """Return a function that calls `function` only on a worker with this version of the package."""
    expected_version, pickled_function = version(_PACKAGE), pickle.dumps(function)

    # A local function is sent as code, so it needs nothing of the package that the worker has.
    def process_file(pickled_task: bytes) -> Record | str:
        """Return the record of the task, or the worker's version if it is not the expected one."""
        if (actual_version := version(_PACKAGE)) != expected_version:
            return actual_version
        record: Record = pickle.loads(pickled_function)(pickle.loads(pickled_task))
        return record

    return process_file


def _run_on_worker(task: FileTask, job: Job, n_threads: int) -> Record:
    """Run a staged `task`, and stop early if the command removes the staging directory."""

    def check_staging_directory(fraction: float) -> None:
        """Raise `InputError` if the result can no longer be delivered."""
        if not task.destination.parent.is_dir():
            raise InputError(
                "the command has ended, or this worker cannot see the output directory"
            )

    with limit_threads(n_threads):
        return run_task(job, task, check_staging_directory)
