"""Behaviour that needs a subprocess: pipes, terminals, signals, resource limits and imports."""

import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest


def start_command(command_line, *, env=None, max_file_bytes=None, **streams):
    """Start the command as a subprocess, with pipes for the streams not given in `streams`."""

    def configure_child():
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if max_file_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    return subprocess.Popen(
        [sys.executable, "-m", "ksvd_denoise", *command_line.split()],
        env=os.environ | (env or {}),
        preexec_fn=configure_child,
        **{"stdin": PIPE, "stdout": PIPE, "stderr": PIPE} | streams,
    )


def get_imported_modules(command_line, status):
    """Run the command, assert that it exits with `status`, and return the modules it imported."""
    process = start_command(command_line, env={"PYTHONPROFILEIMPORTTIME": "1"})
    import_log = process.communicate()[1].decode().splitlines()
    assert process.returncode == status
    return {entry.rpartition("|")[2].strip() for entry in import_log}


@pytest.mark.parametrize(("command_line", "status"), [("--help", 0), ("noisy.png -o x.bad", 2)])
def test_help_and_usage_errors_do_not_import_numpy(command_line, status):
    assert get_imported_modules(command_line, status) & {"click", "numpy"} == {"click"}


def test_default_run_does_not_import_unused_libraries():
    unused_modules = {"PIL", "distributed", "scipy.sparse", "skimage", "tifffile", "tqdm"}
    assert get_imported_modules("noisy.png -o out.png", 0) & {"numpy", *unused_modules} == {"numpy"}


def test_piped_output_equals_file_output(run_cli):
    run_cli("noisy.png -o out.png")
    process = start_command("- -o -")
    result, _ = process.communicate(Path("noisy.png").read_bytes())
    assert (process.returncode, result) == (0, Path("out.png").read_bytes())


def capture_terminal_output(command_line):
    """Run the command with stderr on a pseudoterminal, and return the bytes written to it."""
    parent_fd, child_fd = pty.openpty()
    termios.tcsetwinsize(child_fd, (24, 80))
    output = b""
    with start_command(command_line, stderr=child_fd):
        os.close(child_fd)
        with suppress(OSError):  # Linux raises EIO once the child has closed the terminal.
            while chunk := os.read(parent_fd, 4096):
                output += chunk
    os.close(parent_fd)
    return output


def test_progress_bar_of_a_stack_shows_the_plane_count():
    np.save("stack.npy", np.zeros((7, 20, 20)))
    assert b"plane 0 of 7, " in capture_terminal_output("stack.npy -o out.npy --sigma 0")


def test_progress_bar_is_shown_on_a_terminal():
    output = capture_terminal_output("noisy.png -o out.png --sigma 0")
    assert b"Denoising   0% |" in output
    assert b"\rnoisy.png -> out.png: sigma 0, no noise removed" in output


def test_file_name_outside_the_console_encoding_is_escaped():
    shutil.copy("grey_noisy.png", "雪.png")
    process = start_command("noise 雪.png", env={"PYTHONIOENCODING": "cp1252"})
    assert process.communicate()[0].startswith(rb"\u96ea.png: sigma")
    assert process.returncode == 0


def test_failed_write_keeps_the_previous_file(snapshot_files):
    files_before = snapshot_files()
    process = start_command("noisy.png -o clean.png --force --sigma 0", max_file_bytes=4000)
    assert process.communicate()[1] == b"Error: clean.png: File too large\n"
    assert (process.returncode, snapshot_files()) == (1, files_before)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_batch_leaves_complete_files_and_can_be_resumed(
    run_cli, read_pixels, signal_number
):
    Path("inputs").mkdir()
    for name in "abcd":
        shutil.copy("noisy.png", f"inputs/{name}.png")
    # This FIFO has no writer, so the batch blocks until the signal arrives.
    os.mkfifo("fifo.png")
    process = start_command("inputs fifo.png -o out --sigma 0 --json")
    process.stdout.readline()
    process.send_signal(signal_number)
    assert (process.communicate()[1], process.returncode) == (b"", -signal_number)
    assert signal_number == signal.SIGKILL or not list(Path("out").glob(".*"))
    command_result = run_cli("inputs -o out --sigma 0 --json --skip-existing")
    assert (command_result.status, command_result.records[0]["status"]) == (0, "skipped")
    assert all(
        (read_pixels(f"out/{name}.png") == read_pixels("noisy.png")).all() for name in "abcd"
    )


def test_sigint_during_compilation_writes_no_file(snapshot_files, tmp_path_factory):
    files_before = snapshot_files()
    empty_cache = {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    process = start_command("noisy.png -o out.png", env=empty_cache)
    assert process.stderr.readline().startswith(b"Compiling")
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", -signal.SIGINT)
    assert snapshot_files() == files_before
