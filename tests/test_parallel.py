"""The parallel map, the thread limit and progress callbacks."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from ksvd_denoise import InputError, limit_threads, parallel
from ksvd_denoise.parallel import get_thread_count, map_parallel
from ksvd_denoise.progress import scale_progress

TIMEOUT_SECONDS = 30  # After this, a deadlock fails the test.


@pytest.mark.parametrize("thread_count", [1, 2, 5])
@pytest.mark.parametrize("count", [0, 1, 50])
def test_results_match_the_builtin_map(thread_count, count):
    with limit_threads(thread_count):
        assert list(map_parallel(str, iter(range(count)))) == list(map(str, range(count)))


def test_order_is_kept_when_a_later_item_finishes_first():
    second_done = threading.Event()

    def process_item(item):
        if item:
            second_done.set()
        return item, second_done.wait(TIMEOUT_SECONDS)

    with limit_threads(2):
        assert list(map_parallel(process_item, [0, 1])) == [(0, True), (1, True)]


def test_limit_of_one_runs_in_the_calling_thread():
    with limit_threads(1):
        assert set(map_parallel(lambda _: threading.get_ident(), "abc")) == {threading.get_ident()}


@pytest.mark.parametrize(("workers", "expected"), [(2, 3), (4, 1), (None, 1)])
def test_threads_are_divided_among_workers(workers, expected):
    with limit_threads(6):
        nested_counts = map_parallel(lambda _: get_thread_count(), range(9), n_workers=workers)
        assert set(nested_counts) == {expected}


def test_limit_is_restored_after_an_exception():
    with limit_threads(7):
        with pytest.raises(KeyError), limit_threads(3):
            raise KeyError
        assert get_thread_count() == 7


@pytest.mark.parametrize("count", [-1, 1.5, "2"])
def test_invalid_thread_count_is_rejected(count):
    with pytest.raises(InputError), limit_threads(count):
        pass


@pytest.mark.parametrize("thread_count", [1, 3])
def test_exception_propagates_and_cancels_the_remaining_items(thread_count):
    started = []

    def process_item(item):
        started.append(item)
        return 1 / (item - 2)

    with limit_threads(thread_count), pytest.raises(ZeroDivisionError):
        list(map_parallel(process_item, range(1000)))
    assert len(started) < 100


def test_nested_work_is_cancelled_when_the_caller_stops():
    nested_started, outcomes, never_set = threading.Event(), [], threading.Event()

    def process_item(item):
        if not item:
            return nested_started.wait(TIMEOUT_SECONDS)
        nested_started.set()
        try:
            return list(map_parallel(never_set.wait, [0.01] * 100 * TIMEOUT_SECONDS))
        except CancelledError:
            outcomes.append("cancelled")

    with limit_threads(2):
        results = map_parallel(process_item, [0, 1])
        assert next(results)
        results.close()
    assert outcomes == ["cancelled"]


def test_map_continues_in_a_thread_that_outlives_the_main_thread():
    script = """
import threading
from ksvd_denoise.parallel import limit_threads, map_parallel

def consume_results():
    with limit_threads(2):
        results = map_parallel(lambda item: calls.append(item) or item, range(50))
        first_result = next(results)
        map_started.set()
        threading.main_thread().join()
        print([first_result, *results] == sorted(calls) == list(range(50)))
        print(list(map_parallel(abs, [-1, -2])))

calls, map_started = [], threading.Event()
threading.Thread(target=consume_results).start()
map_started.wait()
"""
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)
    assert output.splitlines() == ["True", "[1, 2]"]


def test_failure_to_start_a_thread_propagates(monkeypatch):
    def reject_submission(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(ThreadPoolExecutor, "submit", reject_submission)
    with limit_threads(2), pytest.raises(RuntimeError, match="new thread"):
        list(map_parallel(str, range(9)))


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("2:cpu,cpuacct:/id", {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 16),
    ],
)
def test_thread_count_respects_the_cgroup_quota(tmp_path, monkeypatch, cgroups, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroups, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(parallel, "_SYSTEM_ROOT", tmp_path)
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    assert get_thread_count() == expected


def test_scaled_progress_callbacks_compose():
    fractions = []
    nested_progress = scale_progress(scale_progress(fractions.append, 0.5, 1), 0, 0.5)
    for fraction in 0, 0.5, 1:
        nested_progress(fraction)
    assert fractions == [0.5, 0.625, 0.75]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_process_creates_its_own_pool():
    with limit_threads(2):
        expected = format_range_in_parallel(20)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(format_range_in_parallel, [20]).get(TIMEOUT_SECONDS) == expected


def format_range_in_parallel(count):
    """Return `range(count)` as strings, slowly enough that every worker thread starts."""
    return list(map_parallel(lambda item: time.sleep(0.001) or str(item), range(count)))
