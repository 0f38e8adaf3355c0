"""Worker processes that simulate examples from the training photographs."""

from concurrent.futures import ProcessPoolExecutor

from ksvd_denoise.parallel import limit_threads

_worker_photographs = []


class SimulationPool(ProcessPoolExecutor):
    """A pool with one process per core, each of which receives the photographs once."""

    def __init__(self, photographs):
        super().__init__(initializer=_store_photographs, initargs=(photographs,))

    def simulate(self, function, *arguments):
        """Return the future of `function(*arguments, photographs)`."""
        return self.submit(_call_with_photographs, function, arguments)


def _store_photographs(photographs):
    """Keep `photographs` for the calls in this worker process."""
    _worker_photographs[:] = photographs


def _call_with_photographs(function, arguments):
    """Return `function(*arguments, photographs)`, computed on one thread."""
    with limit_threads(1):
        return function(*arguments, _worker_photographs)
