"""Denoising many files as the frames of one time series, each with a result of its own."""

import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.batch.local import run_task
from ksvd_denoise.batch.staging import commit_result, stage_tasks
from ksvd_denoise.errors import FileError, InputError, wrap_unexpected_errors
from ksvd_denoise.io.metadata.exif import get_orientation
from ksvd_denoise.pipeline.denoise_job import DenoiseJob
from ksvd_denoise.pipeline.denoise_outputs import DenoiseOutputs
from ksvd_denoise.pipeline.destinations import is_in_place
from ksvd_denoise.pipeline.fitted_image import FittedImage
from ksvd_denoise.pipeline.frames import FrameSequence
from ksvd_denoise.pipeline.job import check_replaceable
from ksvd_denoise.pipeline.streams import open_input
from ksvd_denoise.pipeline.task import FileTask, Record
from ksvd_denoise.pipeline.volumes import InputFile
from ksvd_denoise.progress import Progress, scale_progress
from ksvd_denoise.restoration.denoise_operation import split_fit_progress

type Reporter = Callable[[Record], None]

_SINGLE_FRAME_NOTE = "denoised alone, because no other frame has its format, size and type"


def run_series(
    job: DenoiseJob,
    tasks: Sequence[FileTask],
    skipped: Sequence[FileTask],
    progress: Progress,
    report: Reporter,
) -> None:
    """Denoise the sources of `tasks` jointly, in natural order, and `report` each as it ends.

    The sources of `skipped` are only read, so a resumed run has the same results. An unreadable
    frame is omitted, and frames of another format, size or type form a series of their own.
    """
    pending = set(tasks)
    groups: defaultdict[Hashable, list[FileTask]] = defaultdict(list)
    for task in sorted([*tasks, *skipped] if tasks else [], key=_get_natural_key):
        try:
            with wrap_unexpected_errors(task.source):
                groups[_read_layout(task, is_written=task in pending)].append(task)
        except FileError as error:
            if task in pending:
                report(task.create_record("failed", error=str(error)))
    n_finished = 0
    for frames in groups.values():
        if not (written := [task for task in frames if task in pending]):
            continue
        start, n_finished = n_finished, n_finished + len(written)
        group_progress = scale_progress(progress, start / len(tasks), n_finished / len(tasks))
        if len(frames) == 1:
            record = run_task(job, frames[0], group_progress)
            if record["status"] == "ok" and len(groups) > 1:
                record["note"] = "; ".join(filter(None, [record.get("note"), _SINGLE_FRAME_NOTE]))
            report(record)
        elif any(map(is_in_place, written)):
            _replace_frames(job, frames, group_progress, report)
        else:
            _denoise_frames(job, frames, written, group_progress, report)


def _get_natural_key(task: FileTask) -> tuple[list[list[str | int]], Path]:
    """Return a key that sorts sources by path, with numbers by value: t2 precedes t10."""
    parts = (
        re.split(r"(\d+)", part.casefold()) for part in task.source.absolute().with_suffix("").parts
    )
    tokens = [
        [int(text) if index % 2 else text for index, text in enumerate(part)] for part in parts
    ]
    return tokens, task.source


def _read_layout(task: FileTask, *, is_written: bool) -> Hashable:
    """Return what the frames of one series have in common, or raise `FileError` for a bad one."""
    if task.source.exists() and not task.source.is_file():
        raise InputError(
            "a frame of --series must be a regular file, because it is read repeatedly"
        )
    with open_input(task.source, task.options.max_pixels) as reader:
        if reader.format == "raw":
            raise InputError("--series does not apply to camera raw")
        if is_written:
            check_replaceable(task, reader)
        for index in range(reader.n_planes):
            reader.read_plane(index)  # Damage found later would fail the neighbours too.
        grids = tuple((grid.shape, grid.tobytes()) for grid, _ in reader.get_plane_grids())
        orientation = get_orientation(reader.metadata.exif)
        return reader.format, task.format, tuple(reader.plane_infos), grids, orientation


def _replace_frames(
    job: DenoiseJob, frames: Sequence[FileTask], progress: Progress, report: Reporter
) -> None:
    """Denoise `frames` in place. None is replaced until it is no longer needed as a neighbour."""
    records: list[Record] = []
    with stage_tasks(frames) as staged:
        originals = {str(copy.destination): task for copy, task in zip(staged, frames, strict=True)}
        _denoise_frames(job, staged, staged, progress, records.append)
        for record in records:
            report(commit_result(record, originals[record["output"]]))


def _denoise_frames(
    job: DenoiseJob,
    frames: Sequence[FileTask],
    written: Sequence[FileTask],
    progress: Progress,
    report: Reporter,
) -> None:
    """Denoise `frames`, which have one layout, and write and report those in `written`."""
    writer = _FrameWriter(frames, written, report)
    middle, options = frames[len(frames) // 2], frames[0].options
    fit_progress, run_progress = split_fit_progress(job.options, progress)
    try:
        with wrap_unexpected_errors(middle.source), ExitStack() as resources:
            template = resources.enter_context(
                open_input(middle.source, options.max_pixels, options.nodata)
            )
            sequence = FrameSequence([task.source for task in frames], template, options)
            resources.enter_context(closing(sequence))
            spool = resources.enter_context(
                tempfile.TemporaryFile(dir=written[0].destination.parent)
            )
            writer.write_frames(job.fit_image(middle, sequence, fit_progress), spool, run_progress)
    except FileError as error:
        for task in writer.remaining.values():
            report(task.create_record("failed", error=str(FileError(task.source, error.args[1]))))


class _FrameWriter:
    """Collects the denoised planes of each frame, and writes the frame when it is complete."""

    def __init__(
        self, frames: Sequence[FileTask], written: Sequence[FileTask], report: Reporter
    ) -> None:
        pending = set(written)
        # The frames that are still to be reported, by index
        self.remaining = {index: task for index, task in enumerate(frames) if task in pending}
        self._n_frames, self._report = len(frames), report
        self._start_time = time.perf_counter()

    def write_frames(self, image: FittedImage, spool: BinaryIO, progress: Progress) -> None:
        """Denoise `image` and write its frames. The planes of incomplete frames are in `spool`."""
        n_planes = image.source.reader.n_planes // self._n_frames
        offsets: defaultdict[int, dict[int, int]] = defaultdict(dict)

        def collect_plane(index: int, pixels: NDArray[Any]) -> None:
            """Spool the plane at `index` in the series, or write its frame if it is the last."""
            frame_index, plane_index = divmod(index, n_planes)
            if frame_index not in self.remaining:
                return
            frame_offsets = offsets[frame_index]
            if len(frame_offsets) < n_planes - 1:
                frame_offsets[plane_index] = spool.seek(0, os.SEEK_END)
                np.save(spool, pixels)
                return

            def load_pixels(requested_index: int) -> NDArray[Any]:
                """Return the denoised plane at this index in the frame."""
                if requested_index == plane_index:
                    return pixels
                spool.seek(frame_offsets[requested_index])
                spooled: NDArray[Any] = np.load(spool)
                return spooled

            indices = range(frame_index * n_planes, (frame_index + 1) * n_planes)
            record = self._write_frame(self.remaining[frame_index], image, indices, load_pixels)
            del self.remaining[frame_index], offsets[frame_index]
            self._report(record)
            if not offsets:
                spool.truncate(0)

        all_indices = range(image.source.reader.n_planes)
        skipped = {index for index in all_indices if index // n_planes not in self.remaining}
        image.denoise_planes(collect_plane, progress, skipped)

    def _write_frame(
        self,
        task: FileTask,
        image: FittedImage,
        indices: range,
        load_pixels: Callable[[int], NDArray[Any]],
    ) -> Record:
        """Write the planes of `image` at `indices` with the metadata of their own source."""
        conversions = image.conversions[indices.start : indices.stop]
        try:
            with wrap_unexpected_errors(task.source), ExitStack() as resources:
                reader = resources.enter_context(
                    open_input(task.source, task.options.max_pixels, task.options.nodata)
                )
                outputs = DenoiseOutputs(
                    task, InputFile(reader), image.files, image.crop, conversions, resources
                )
                for index in range(len(indices)):
                    outputs.write_pixels(index, load_pixels(index))
                scores = outputs.finish()
        except FileError as error:
            return task.create_record("failed", error=str(error))
        fields = image.describe_planes(indices, task.options) | scores
        fields["options"]["series"] = True
        previous_time, self._start_time = self._start_time, time.perf_counter()
        return task.create_record(
            "ok", **fields, seconds=round(self._start_time - previous_time, 3)
        )
