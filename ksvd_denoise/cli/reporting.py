"""Running a batch with a progress bar, and printing the result of each task."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from statistics import fmean

from ksvd_denoise.batch.local import read_plane_infos, run_locally
from ksvd_denoise.cli.batch import Batch, Plan
from ksvd_denoise.cli.terminal import (
    announce_compilation,
    print_error,
    print_json,
    print_line,
    show_progress_bar,
)
from ksvd_denoise.errors import FileError, wrap_file_errors
from ksvd_denoise.parallel import get_thread_count, limit_threads
from ksvd_denoise.pipeline.job import Job
from ksvd_denoise.pipeline.records import add_version
from ksvd_denoise.pipeline.task import STDIO, FileTask, Record
from ksvd_denoise.progress import Progress
lazy from ksvd_denoise.batch.cluster import run_on_cluster

# Runs all tasks, and passes the record of each to its second argument.
type Runner = Callable[[Progress, Callable[[Record], None]], None]

_SCORES = "psnr", "input_psnr", "ssim"
# The parts of a summary line, by the field that a record must have for each
_SUMMARY_FORMATS = {
    "sigma": "sigma {sigma:.4g}",
    "hot_pixels": "{hot_pixels} hot pixels removed",
    "axis_used": "along {axis_used}",
    "dictionary_used": "dictionary {dictionary_used}",
    "dictionary_note": "{dictionary_note}",
    "psnr": "PSNR {psnr:.2f} dB (from {input_psnr:.2f})",
    "ssim": "SSIM {ssim:.4f}",
    "filled_pixels": "{filled_pixels} pixels filled",
    "note": "{note}",
    "seconds": "{seconds:.2f} s",
}


def run_batch(
    job: Job, plan: Plan, batch: Batch, description: str, runner: Runner | None = None
) -> int:
    """Run `job` on every task, or else call `runner`, and return the exit status."""
    tasks, start_time = plan.tasks, time.perf_counter()
    records: list[Record] = []
    _print_skipped(plan.skipped, batch)
    if batch.dry_run:
        return _print_plan(plan, batch)

    def count_planes() -> int:
        """Return the number of planes that the progress bar counts."""
        return len(read_plane_infos(tasks[0])) if len(tasks) == 1 else 1

    def report_record(record: Record) -> None:
        """Print `record`, and keep it for the totals."""
        _print_record(record, batch)
        records.append(record)

    with (
        limit_threads(batch.jobs or get_thread_count()),
        announce_compilation(quiet=batch.quiet),
        show_progress_bar(description, quiet=batch.quiet, count_planes=count_planes) as progress,
    ):
        if runner:
            runner(progress, report_record)
        else:
            with closing(_run_tasks(job, tasks, batch, progress)) as results:
                for record in results:
                    report_record(record)
    n_failed = sum(record["status"] == "failed" for record in records)
    if len(tasks) > 1 and not (batch.quiet or batch.as_json):
        seconds = time.perf_counter() - start_time
        totals = f"{len(tasks) - n_failed} written, {n_failed} failed, {seconds:.1f} s"
        print_line(totals + _format_mean_scores(records))
    return 1 if n_failed else 0


def _run_tasks(
    job: Job, tasks: Sequence[FileTask], batch: Batch, progress: Progress
) -> Generator[Record]:
    """Return a generator that runs each task on its own, here or on the cluster."""
    if not batch.scheduler:
        return run_locally(job, tasks, progress)
    return run_on_cluster(
        job, tasks, progress, address=batch.scheduler, threads_per_file=batch.jobs or 1
    )


def _print_skipped(tasks: Sequence[FileTask], batch: Batch) -> None:
    """Print the tasks that `--skip-existing` skips, or their number."""
    for task in tasks:
        _print_record(task.create_record("skipped"), batch)
    if tasks and not (batch.quiet or batch.as_json):
        print_line(f"skipped {len(tasks)} of the inputs, whose outputs exist")


def _print_plan(plan: Plan, batch: Batch) -> int:
    """Print each input with its outputs on stdout, and return 1 if an input is missing."""
    status = 0
    for task in plan.tasks:
        try:
            for path in task.inputs:
                with wrap_file_errors(path):
                    if path != STDIO:
                        path.stat()
        except FileError as error:
            _print_record(task.create_record("failed", error=str(error)), batch)
            status = 1
            continue
        _print_record(task.create_record("planned"), batch)
        for output in () if batch.as_json else (task.destination, *plan.auxiliary_outputs):
            print_line(f"{task.source} -> {output}", stderr=False)
    return status


def _print_record(record: Record, batch: Batch) -> None:
    """Print the error, JSON line or summary of one task."""
    if record["status"] == "failed":
        print_error(record["error"])
    if batch.as_json:
        print_json(add_version(record))
    elif record["status"] == "ok" and not batch.quiet:
        print_line(f"{record['input']} -> {record['output']}: {_format_summary(record)}")


def _format_mean_scores(records: Sequence[Record]) -> str:
    """Return the end of the totals: the mean of each score over the files that have it."""
    means = {
        name: fmean(scores)
        for name in _SCORES
        if (scores := [record[name] for record in records if name in record])
    }
    return "".join(
        f", mean {text.format(**means)}" for name, text in _SUMMARY_FORMATS.items() if name in means
    )


def _format_summary(record: Record) -> str:
    """Return the fields of a successful task as text."""
    formats = {name: text for name, text in _SUMMARY_FORMATS.items() if name in record}
    if "axis_used" in formats and not record["axis_used"]:
        formats["axis_used"] = "each plane alone"
    if not record.get("hot_pixels"):
        formats.pop("hot_pixels", None)
        if record.get("sigma") == 0:
            formats["sigma"] = "sigma 0, no noise removed (pass --sigma to set a level)"
    return ", ".join(text.format(**record) for text in formats.values())
