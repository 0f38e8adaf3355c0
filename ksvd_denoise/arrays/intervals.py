"""Overlapping intervals of an axis, from which slabs and tiles are built."""

from itertools import pairwise
from typing import NamedTuple


class PaddedSlice(NamedTuple):
    """An interval of the output, and the wider interval of the input that it is computed from."""

    output: slice
    padded: slice

    @property
    def inner(self) -> slice:
        """`output`, relative to the start of `padded`."""
        return slice(self.output.start - self.padded.start, self.output.stop - self.padded.start)


def pad_interval(interval: slice, axis_length: int, margin: int, alignment: int = 1) -> PaddedSlice:
    """Widen `interval` by `margin` within the axis, to start at a multiple of `alignment`."""
    start = max(0, (interval.start - margin) // alignment * alignment)
    return PaddedSlice(interval, slice(start, min(axis_length, interval.stop + margin)))


def split_interval(
    interval: slice, axis_length: int, max_length: int, margin: int, alignment: int = 1
) -> list[PaddedSlice]:
    """Split `interval` into nearly equal parts of about `max_length` at most, and pad each."""
    length = interval.stop - interval.start
    n_parts = -(-length // max_length)
    bounds = {interval.start, interval.stop}
    for index in range(1, n_parts):
        bound = interval.start + index * length // n_parts
        bounds.add(max(interval.start, bound - bound % alignment))
    return [
        pad_interval(slice(start, stop), axis_length, margin, alignment)
        for start, stop in pairwise(sorted(bounds))
    ]
