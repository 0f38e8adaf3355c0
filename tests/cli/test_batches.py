"""Commands with several inputs, run locally and on a Dask cluster."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client, KilledWorker, LocalCluster
from PIL import Image

from ksvd_denoise.batch import cluster as cluster_module
from ksvd_denoise.batch.local import run_locally
from ksvd_denoise.parallel import get_thread_count, limit_threads
from ksvd_denoise.pipeline.task import FileOptions, FileTask
from ksvd_denoise.progress import ignore_progress


@pytest.fixture
def input_tree():
    """`shots/`: two images, a subdirectory with a third, a hidden image and a text file."""
    Path("shots/day 2").mkdir(parents=True)
    for name in ("a.png", "b.PNG", "day 2/c.png", ".hidden.png", "notes.txt"):
        shutil.copy("grey_noisy.png", f"shots/{name}")


def list_files(directory):
    """Return the relative paths of the files under `directory`, recursively."""
    paths = Path(directory).rglob("*")
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())


def list_entries(directory):
    """Return the names of the files and subdirectories directly in `directory`."""
    return sorted(path.name for path in Path(directory).iterdir())


def create_input_files(file_count):
    """Create `inputs/` with `file_count` copies of a noisy image, and return their names."""
    Path("inputs").mkdir()
    for index in range(file_count):
        shutil.copy("grey_noisy.png", f"inputs/{index:03}.png")
    return list_files("inputs")


def test_files_and_directories_are_written_to_the_output_directory(
    run_cli, read_pixels, input_tree
):
    assert run_cli("shots noisy.png -o out").status == 0
    assert list_files("out") == ["a.png", "b.PNG", "noisy.png"]
    run_cli("grey_noisy.png -o expected.png")
    np.testing.assert_array_equal(read_pixels("out/a.png"), read_pixels("expected.png"))


def test_recursive_mirrors_the_tree_and_excludes_the_output_directory(run_cli, input_tree):
    for _ in range(2):
        assert run_cli("shots -o shots/out --recursive --format tif --force --sigma 0").status == 0
        assert list_files("shots/out") == ["a.tif", "b.tif", "day 2/c.tif"]
    with Image.open("shots/out/a.tif") as result:
        assert result.format == "TIFF"


def test_invalid_file_does_not_abort_the_batch(run_cli, input_tree):
    Path("shots/a.png").write_text("not an image")
    command_result = run_cli("gone.png shots -o out --json")
    assert command_result.status == 1
    assert [(record["input"], record["status"]) for record in command_result.records] == [
        ("gone.png", "failed"),
        ("shots/a.png", "failed"),
        ("shots/b.PNG", "ok"),
    ]
    assert "not an image" in command_result.records[1]["error"]
    assert list_files("out") == ["b.PNG"]


def test_skip_existing_resumes_a_batch(run_cli, input_tree):
    Path("out").mkdir()
    Path("out/b.PNG").write_text("done before")
    assert run_cli("shots -o out").has_error("out/b.PNG: already exists")
    assert list_files("out") == ["b.PNG"]
    for expected_statuses in (["skipped", "ok"], ["skipped", "skipped"]):
        command_result = run_cli("shots -o out --skip-existing --json")
        assert command_result.status == 0
        assert [record["status"] for record in command_result.records] == expected_statuses
    assert Path("out/b.PNG").read_text() == "done before"


def test_job_count_does_not_change_the_outputs(run_cli, snapshot_files):
    create_input_files(3)
    shutil.copy("noisy.png", "inputs")
    assert run_cli("inputs -o out --mode tune --jobs 1").status == 0
    sequential_files = snapshot_files()
    assert run_cli("inputs -o out --mode tune --jobs 3 --force").status == 0
    assert snapshot_files() == sequential_files


def test_small_files_run_concurrently_and_a_large_file_gets_all_threads():
    small_paths = [f"inputs/{name}" for name in create_input_files(4)]
    Image.new("1", (6000, 4000)).save("large.png")
    names = [*small_paths[:2], "large.png", *small_paths[2:]]
    tasks = [FileTask(Path(name), Path("unused"), None, FileOptions()) for name in names]
    barrier = threading.Barrier(2, timeout=60)

    def record_thread_count(task, image, progress):
        if task.source.name != "large.png":
            barrier.wait()  # Times out unless two small files run concurrently.
        return {"threads": get_thread_count()}

    with limit_threads(2):
        records = list(run_locally(record_thread_count, tasks, ignore_progress))
    assert [record["threads"] for record in records] == [1, 1, 2, 1, 1]


@pytest.fixture
def process_cluster():
    """A client of two worker processes on the loopback interface."""
    loopback_options = {
        "host": "127.0.0.1",
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    worker_options = {"n_workers": 2, "threads_per_worker": 1}
    with (
        LocalCluster(dashboard_address=None, **loopback_options, **worker_options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_cluster_completes_every_file_when_workers_are_killed(
    run_cli, read_pixels, process_cluster
):
    names = create_input_files(6)
    run_cli("grey_noisy.png -o expected.png --preset fast")
    os.mkfifo(fifo := Path("fifo.png"))  # A worker blocks while it reads this.
    worker_pids = process_cluster.run(os.getpid).values()

    def kill_workers_during_read():
        # open() returns once a worker reads the FIFO. The retry then finds a regular file.
        with fifo.open("wb"):
            Path("grey_noisy.png").replace(fifo)
            for pid in worker_pids:
                os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_workers_during_read, daemon=True).start()
    command_line = "inputs fifo.png gone.png -o out --json --preset fast --scheduler"
    command_result = run_cli(command_line, process_cluster.scheduler.address)
    assert command_result.has_error("gone.png: no such file")
    output_paths = [
        record["output"] for record in command_result.records if record["status"] == "ok"
    ]
    assert sorted(output_paths) == [f"out/{name}" for name in [*names, "fifo.png"]]
    assert list_entries("out") == [*names, "fifo.png"]
    for path in output_paths:
        np.testing.assert_array_equal(read_pixels(path), read_pixels("expected.png"))


@pytest.fixture
def thread_cluster():
    """A scheduler and one worker as threads of this process."""
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    loopback_options = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(
        processes=False, n_workers=1, threads_per_worker=1, **options, **loopback_options
    ) as cluster:
        yield cluster


def test_cluster_scores_references_and_preserves_times(run_cli, thread_cluster):
    [name] = create_input_files(1)
    os.utime(f"inputs/{name}", (1e9, 1e9))
    Path("truth").mkdir()
    shutil.copy("grey_clean.png", f"truth/{name}")
    command_line = "inputs -o out --reference truth --preserve-times --json --scheduler"
    [record] = run_cli(command_line, thread_cluster.scheduler_address).records
    assert record["psnr"] > record["input_psnr"] + 3
    assert Path("out", name).stat().st_mtime == 1e9


def wait_until(condition):
    """Poll `condition` until it is true, with a timeout of 60 seconds."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_cluster_command(address, command_line):
    """Start the command as a subprocess that uses the scheduler at `address`."""
    command = [sys.executable, "-m", "ksvd_denoise", *command_line.split(), "--sigma", "0"]
    return subprocess.Popen([*command, "--scheduler", address], stderr=subprocess.PIPE)


def test_workers_write_nothing_after_the_command_is_terminated(thread_cluster):
    os.mkfifo("slow.png")
    process = start_cluster_command(thread_cluster.scheduler_address, "slow.png -o out/")
    with Path("slow.png").open("wb") as pipe:  # Opens once the worker is reading it.
        process.terminate()
        process.communicate()
        Path("out/slow.png").write_text("made later")
        pipe.write(Path("noisy.png").read_bytes())
    wait_until(lambda: not thread_cluster.workers[0].state.executing_count)
    assert list_entries("out") == ["slow.png"]
    assert Path("out/slow.png").read_text() == "made later"


def test_scheduler_failure_prints_one_error_line():
    scheduler_options = "--host 127.0.0.1 --port 0 --dashboard-address 127.0.0.1:0"
    scheduler_options += " --scheduler-file scheduler.json"
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", *scheduler_options.split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as scheduler:
        try:
            wait_until(
                lambda: any(b"}" in path.read_bytes() for path in Path().glob("scheduler.json"))
            )
            address = json.loads(Path("scheduler.json").read_text())["address"]
            process = start_cluster_command(address, "noisy.png -o out/")
            wait_until(lambda: any(path.is_dir() for path in Path().glob("out/.*")))
        finally:
            scheduler.kill()
    lines = process.communicate()[1].decode().splitlines()
    assert lines == [
        f"Error: {address}: lost the connection to the scheduler; pass --skip-existing to resume"
    ]
    assert (process.returncode, list_entries("out")) == (1, [])


def test_worker_version_mismatch_is_reported(run_cli, thread_cluster, monkeypatch):
    def get_fake_version(package):
        return "0.0.1" if "Dask" in threading.current_thread().name else "2.0"

    monkeypatch.setattr("ksvd_denoise.batch.cluster.version", get_fake_version)
    command_result = run_cli("noisy.png -o out/ --scheduler", thread_cluster.scheduler_address)
    assert command_result.has_error("a worker has ksvd-denoise 0.0.1, expected 2.0")
    assert list_entries("out") == []


def test_only_the_file_that_crashes_workers_fails(run_cli, thread_cluster, monkeypatch):
    names = create_input_files(3)
    run_task, started_names = cluster_module.run_task, []

    def run_task_or_crash(job, task, progress):
        started_names.append(task.source.name)
        # Dask also fails tasks that shared a worker with the crashing one: each first attempt here.
        if task.source.name == names[1] or started_names.count(task.source.name) == 1:
            raise KilledWorker("key", SimpleNamespace(address="worker"), 3)
        return run_task(job, task, progress)

    monkeypatch.setattr(cluster_module, "run_task", run_task_or_crash)
    command_line = "inputs -o out --sigma 0 --scheduler"
    command_result = run_cli(command_line, thread_cluster.scheduler_address)
    assert command_result.has_error("001.png: every worker that ran it died")
    assert list_files("out") == [names[0], names[2]]
