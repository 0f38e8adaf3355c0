"""Simulated images with known noise: the training data of all bundled weights.

Throughout this package, `rng` is a `numpy.random.Generator`, `size` is the height and width of the
result in pixels, and `photographs` is the list that `load_photographs` returns. Reordering draws
from `rng` changes the training data that a seed produces.
"""
