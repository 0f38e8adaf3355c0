"""The `ksvd-denoise` process: its environment, its signals and its exit."""

import gc
import io
import logging
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from ksvd_denoise.cli.terminal import close_progress_bar
from ksvd_denoise.io.atomic import abort_writes
lazy from ksvd_denoise.cli.commands import run_command

# The package runs threads of its own, and BLAS and LibRaw read these once, when they load.
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"], "1"
)
_STOP_SIGNALS = {"SIGINT", "SIGTERM", "SIGHUP"}
_WINDOWS_CONTROL_C_EXIT = 0xC000013A - 2**32


def main() -> int:
    """Run the command line of this process and return its exit status."""
    os.environ.update(_SINGLE_THREAD_ENVIRONMENT)
    # Libraries warn and log about harmless irregularities in files. Failures raise exceptions.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    logging.disable()
    if isinstance(raw_stdout := getattr(sys.stdout, "buffer", None), io.RawIOBase):
        # With PYTHONUNBUFFERED, stdout is a raw stream, whose short writes go unnoticed.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw_stdout), sys.stdout.encoding)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # For names outside its code page.
    for signal_number in signal.Signals:
        is_stop_signal = signal_number.name in _STOP_SIGNALS
        if is_stop_signal and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _exit_on_signal)
    status = 1

    def run_in_worker() -> None:
        """Run the command, and store its exit status."""
        nonlocal status
        status = run_command(sys.argv[1:])

    # Python handles signals in the main thread only, so it must stay out of compilers and codecs.
    worker = threading.Thread(target=run_in_worker)
    worker.start()
    while worker.is_alive():
        worker.join(0.1)
    # A failed write has been reported. Closing discards its bytes, which exit would flush again.
    with suppress(OSError, AttributeError):
        sys.stdout.close()
    gc.freeze()  # Skips a final garbage collection over numba's many objects.
    return status


def _exit_on_signal(signal_number: int, _: FrameType | None) -> NoReturn:
    """Exit without waiting for threads, which cannot be interrupted inside compiled code."""
    try:
        abort_writes()
        close_progress_bar()
    finally:
        if os.name == "nt":
            os._exit(_WINDOWS_CONTROL_C_EXIT)
        # A shell continues its loop unless the signal itself ends the process.
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
        os._exit(128 + signal_number)  # PID 1 of a container ignores the default action.
