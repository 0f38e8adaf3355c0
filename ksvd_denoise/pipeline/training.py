"""The planes of many files as one stream of training images."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.errors import FileError, wrap_unexpected_errors
from ksvd_denoise.pipeline.streams import open_input
from ksvd_denoise.pipeline.task import FileOptions
from ksvd_denoise.progress import Progress


def read_training_images(
    paths: Sequence[Path],
    options: FileOptions,
    on_error: Callable[[FileError], None],
    progress: Progress,
) -> Iterator[NDArray[Any]]:
    """Yield one grey or RGB image at a time. A file that cannot be read is passed to `on_error`."""
    for n_finished, path in enumerate(paths, start=1):
        try:
            with (
                wrap_unexpected_errors(path),
                open_input(path, options.max_pixels, options.nodata) as reader,
            ):
                for index in range(reader.n_planes):
                    pixels = reader.read_plane(index).to_masked_array()
                    if pixels.shape[2:] in [(), (3,)]:
                        yield pixels
                    else:
                        yield from np.moveaxis(pixels, -1, 0)
        except FileError as error:
            on_error(error)
        progress(n_finished / len(paths))
