"""Results that are written into hidden directories, and moved to their destinations later."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from ksvd_denoise.errors import FileError, wrap_file_errors
from ksvd_denoise.io.atomic import commit_file, create_scratch_directory
from ksvd_denoise.pipeline.task import FileTask, Record


@contextmanager
def stage_tasks(tasks: Sequence[FileTask]) -> Iterator[list[FileTask]]:
    """Yield copies of `tasks`, with absolute paths, that write into temporary directories."""
    with ExitStack() as resources:
        directories = {
            parent: resources.enter_context(create_scratch_directory(parent.absolute()))
            for parent in {task.destination.parent for task in tasks}
        }
        yield [
            replace(
                task,
                source=task.source.absolute(),
                reference=task.reference and task.reference.absolute(),
                destination=directories[task.destination.parent] / task.destination.name,
                # A rerun may find the result that its dead worker wrote.
                options=replace(task.options, overwrite=True),
            )
            for task in tasks
        ]


def commit_result(record: Record, task: FileTask) -> Record:
    """Move the staged result in `record` to the destination of `task`, and return its record."""
    staged_path = record["output"]
    if record["status"] == "failed":
        message = record["error"].replace(staged_path, str(task.destination))
        return task.create_record("failed", error=message)
    try:
        with wrap_file_errors(task.destination):
            commit_file(Path(staged_path), task.destination, overwrite=task.options.overwrite)
    except FileError as error:
        return task.create_record("failed", error=str(error))
    return record | task.create_record("ok")
