"""Notification that numba has started to compile a kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numba.core import event


class _FirstCompileListener(event.Listener):  # type: ignore[misc]
    """A numba event listener that calls `callback` when the first compilation starts."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self.pending_callbacks = [callback]

    def on_start(self, _: object) -> None:
        """Call the callback, unless it has been called already."""
        if self.pending_callbacks:
            self.pending_callbacks.pop()()

    def on_end(self, _: object) -> None:
        """Do nothing. `Listener` requires this method."""


@contextmanager
def notify_first_compile(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` once if a kernel used in this block is not in the cache."""
    with event.install_listener("numba:compile", _FirstCompileListener(callback)):
        yield
