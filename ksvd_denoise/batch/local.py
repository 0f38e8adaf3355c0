"""Running a job on many tasks with this machine's cores."""

import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import groupby

from ksvd_denoise.errors import FileError, wrap_unexpected_errors
from ksvd_denoise.io.plane import PlaneInfo
from ksvd_denoise.parallel import get_thread_count, map_parallel
from ksvd_denoise.pipeline.job import Job, run_job
from ksvd_denoise.pipeline.streams import open_input
from ksvd_denoise.pipeline.task import FileTask, Record, get_input_name
from ksvd_denoise.progress import Progress

# Bounds memory: 24-megapixel files run one at a time, each on all cores.
_MAX_CONCURRENT_PIXELS = 24_000_000
_SMALL_FILE_PIXELS = 2_000_000


def run_task(job: Job, task: FileTask, progress: Progress) -> Record:
    """Run `job` on `task`, and return a failure as a record instead of raising it."""
    try:
        with wrap_unexpected_errors(get_input_name(task.source)):
            return run_job(job, task, progress)
    except FileError as error:
        return task.create_record("failed", error=str(error))


def run_locally(job: Job, tasks: Sequence[FileTask], progress: Progress) -> Generator[Record]:
    """Yield the record of each task in order, running as many at once as memory allows."""
    lock = threading.Lock()
    total_fraction = 0.0

    def run_with_progress(task: FileTask) -> Record:
        """Run `task`, and add its progress to that of the batch."""
        task_fraction = 0.0

        def update_progress(fraction: float) -> None:
            """Record that this `fraction` of the task is done."""
            nonlocal task_fraction, total_fraction
            with lock:
                total_fraction += fraction - task_fraction
                task_fraction = fraction
                progress(total_fraction / len(tasks))

        record = run_task(job, task, update_progress)
        update_progress(1)
        return record

    # Small and large files form separate groups, so that one large file does not slow the rest.
    n_pixels = {task: _count_pixels(task) if len(tasks) > 1 else 1 for task in tasks}
    for _, members in groupby(tasks, key=lambda task: n_pixels[task] <= _SMALL_FILE_PIXELS):
        group = list(members)
        max_workers = _MAX_CONCURRENT_PIXELS // max(n_pixels[task] for task in group)
        n_workers = max(1, min(get_thread_count(), max_workers))
        yield from map_parallel(run_with_progress, group, n_workers=n_workers)


def read_plane_infos(task: FileTask) -> Sequence[PlaneInfo]:
    """Return the source's plane headers, or nothing if they cannot be read in advance."""
    with suppress(FileError), wrap_unexpected_errors(task.source):
        if task.source.is_file():  # A pipe can be read only once.
            with open_input(task.source, task.options.max_pixels) as reader:
                return reader.plane_infos
    return []


def _count_pixels(task: FileTask) -> int:
    """Return the number of pixels in all planes of the source, or 1 if that is unknown."""
    return sum(info.height * info.width for info in read_plane_infos(task)) or 1
