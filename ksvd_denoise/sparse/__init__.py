"""Sparse coding and K-SVD on plain matrices, with signals and atoms as rows.

`length` is the number of entries in a signal or an atom. A padded matrix has its rows extended with
zeros to a multiple of `LANE_COUNT`. A `valid_mask` has the shape and dtype of the signals, with 1
for a valid entry and 0 for a missing one. Kernels take one with no rows in place of None, so that
one compiled version serves both cases.
"""
