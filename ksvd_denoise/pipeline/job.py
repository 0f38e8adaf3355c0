"""The interface of the jobs that turn one file into another, and running one on a task."""

import time
from collections.abc import Callable

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.pipeline.destinations import is_in_place
from ksvd_denoise.pipeline.streams import open_input
from ksvd_denoise.pipeline.task import FileTask, Record
from ksvd_denoise.progress import Progress

# Writes the result of a task from its open source, and returns further fields for its record.
type Job = Callable[[FileTask, ImageReader, Progress], Record]


def check_replaceable(task: FileTask, reader: ImageReader) -> None:
    """Raise `InputError` if the result of `task` replaces a source whose content it omits."""
    if is_in_place(task) and (content := reader.find_omitted_content()):
        raise InputError(f"replacing it would lose {content}; choose another output")


def run_job(job: Job, task: FileTask, progress: Progress) -> Record:
    """Run `job` on `task` and return its record, or raise `FileError`."""
    start_time = time.perf_counter()
    with open_input(task.source, task.options.max_pixels, task.options.nodata) as reader:
        check_replaceable(task, reader)
        fields = job(task, reader, progress)
    return task.create_record("ok", **fields, seconds=round(time.perf_counter() - start_time, 3))
